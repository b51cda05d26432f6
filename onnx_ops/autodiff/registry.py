"""Which operators have a gradient, and where it comes from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from onnx_ops.graph.builder import Tensor
from onnx_ops.graph.nodes import Node
from onnx_ops.graph.reading.importer import FOREIGN_OUTPUTS, KEPT_FUNCTIONS
from onnx_ops.graph.replay import rank_only
from onnx_ops.graph.shapes.tensor_info import TensorInfo

Key = tuple[str, str]
Gradients = Tensor | Sequence[Tensor | None] | None
Cotangents = Sequence[Tensor | None]
Lowering = Callable[[Node], Tensor | Sequence[Tensor]]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[[Node, Any], Gradients]
    broadcasts: bool
    all_outputs: bool


RULES: dict[Key, Rule] = {}
LOWERINGS: dict[Key, Lowering] = {}

# Operators that are constant almost everywhere, or that read only a shape or a type.
ZERO_GRADIENT = frozenset(
    ("", name)
    for name in (
        "Bernoulli Ceil ConstantOfShape EyeLike Floor Hardmax RandomNormalLike "
        "RandomUniformLike Round SequenceLength Shape Sign Size"
    ).split()
)
# Their integer outputs stand for real numbers, so a gradient must not stop at them in silence.
QUANTISERS = frozenset(["QuantizeLinear", "DynamicQuantizeLinear", "BitCast"])


def vjp(
    *op_types: str,
    domain: str = "",
    broadcasts: bool = False,
    all_outputs: bool = False,
    like_input: int | None = None,
) -> Callable[[F], F]:
    """Register `rule(node, g)`, which returns one gradient for each input, in order.

    `None` is a gradient of zero. A wanted input that the result leaves out is refused by name.
    With `broadcasts`, a gradient may have the output's shape, and is summed to the input's.
    With `all_outputs`, `g` is a list with a cotangent or `None` for each output.
    `like_input` says that a foreign node's outputs have the type and shape of that input.
    """

    def register(function: F) -> F:
        for op_type in op_types:
            RULES[domain, op_type] = Rule(function, broadcasts, all_outputs)
            if domain:
                KEPT_FUNCTIONS.add((domain, op_type))
                FOREIGN_OUTPUTS[domain, op_type] = outputs
        return function

    def outputs(node: Node, declared: Sequence[TensorInfo]) -> list[TensorInfo]:
        if like_input is not None:
            return [replace(node.operands[like_input].facts, known=None)] * len(declared)
        dtype = next((x.dtype for x in node.operands if x.is_float), None)
        return [
            TensorInfo(dtype) if facts.dtype is None else rank_only(facts) for facts in declared
        ]

    return register


def lowering(*op_types: str, domain: str = "") -> Callable[[F], F]:
    """Register `lower(node)`, which computes the node's outputs from simpler operators.

    The forward pass keeps the node itself; the gradient is that of the simpler operators.
    """

    def register(function: F) -> F:
        LOWERINGS.update({(domain, op_type): function for op_type in op_types})
        return function

    return register


def custom_vjp(
    output: Tensor, inputs: list[Tensor], rule: Callable[[Cotangents], Gradients]
) -> None:
    """Give the one node that makes `output` its own rule, which leads straight back to `inputs`.

    The nodes in between are skipped. Where `rule` returns `None`, the usual rules apply.
    """
    assert output.node is not None
    output.node.custom_vjp = (inputs, rule)
