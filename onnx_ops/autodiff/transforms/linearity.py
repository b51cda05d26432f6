"""A user's rule may clip or normalise its cotangent. It then has no transpose."""

from collections.abc import Sequence
from contextlib import suppress

from onnx_ops.autodiff.transforms.axis_links import ELEMENTWISE, REDUCTIONS
from onnx_ops.autodiff.walk import backward
from onnx_ops.errors import GradientError
from onnx_ops.graph.builder import op
from onnx_ops.graph.nodes import Node, Tensor, made_since, next_serial, with_nested
from onnx_ops.graph.overrides import is_overridden
from onnx_ops.graph.scopes import current_scope, setting

_NONLINEAR = (ELEMENTWISE | REDUCTIONS).difference(
    "Add Cast Div Identity Mean Mul Neg ReduceMean ReduceSum Sub Sum Where".split()
) | frozenset(
    (
        "ArgMax ArgMin GlobalMaxPool Hardmax InstanceNormalization LayerNormalization LogSoftmax "
        "LpNormalization MaxPool QuantizeLinear Softmax TopK"
    ).split()
)
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Mul")


def refuse_nonlinear_rules(node: Node) -> None:
    """For `node`, and for the nodes of its branches or its loop body."""
    for inner in filter(is_overridden, with_nested([node])):
        nodes, cotangents = _rule_of(inner)
        if (culprit := _first_nonlinear(nodes, set(cotangents))) is not None:
            raise GradientError(
                f"its rule is not linear in the cotangent, which it gives to {culprit.op_type}, "
                "so it has no forward mode",
                node=None if inner is node else str(inner),
                remedy="Use reverse mode",
            )


def _rule_of(node: Node) -> tuple[list[Node], list[Tensor]]:
    """The nodes that its rule makes, and the cotangents that they read."""
    with setting(current_scope, node.scope):
        seeds = {y: op.Identity(y) for y in node.outputs if y.is_float}
        since, found = next_serial(), []
        for x in (x for x in node.sources if x.is_float):
            with suppress(GradientError):  # it matters only if that input is on the path
                found += backward(seeds, [x], since=node.serial - 1)
    return made_since((g for g in found if g is not None), since), list(seeds.values())


def _first_nonlinear(nodes: Sequence[Node], linear: set[Tensor]) -> Node | None:
    for node in nodes:
        reads = [x in linear for x in node.sources]
        if not any(reads) or _is_harmless_test(node):
            continue
        is_product = node.op_type in _PRODUCTS and sum(reads[:2]) > 1
        if node.op_type in _NONLINEAR or is_product or (node.op_type == "Div" and reads[1]):
            return node
        linear.update(node.outputs)
    return None


def _is_harmless_test(node: Node) -> bool:
    """A rule may treat a cotangent of 0, NaN or infinity apart, and stay linear for all others."""
    if node.op_type == "Equal":
        return any(x.constant is not None and not x.constant.any() for x in node.operands)
    return node.op_type in ("IsInf", "IsNaN", "Shape", "Size")
