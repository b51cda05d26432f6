"""Forward mode. A node's rule is linear in its cotangent, and its transpose is the node's JVP.

So the backward walk, run over the nodes that the rule made, gives the tangents.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from onnx_ops.autodiff.cotangents import add, or_zeros
from onnx_ops.autodiff.refusals import refusal
from onnx_ops.autodiff.rules._routing import same_operator
from onnx_ops.autodiff.transforms.linearity import refuse_nonlinear_rules
from onnx_ops.autodiff.transforms.sizes import SizeTable, with_facts
from onnx_ops.autodiff.walk import backward, stand_in
from onnx_ops.errors import GradientError, OnnxOpsError
from onnx_ops.graph.activity import active_tensors, is_level, useful_tensors
from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.helpers import assume_shape, count_of, full
from onnx_ops.graph.nodes import (
    Node,
    Tensor,
    ancestors,
    as_tensor,
    constant,
    made_since,
    next_serial,
)
from onnx_ops.graph.overrides import is_overridden
from onnx_ops.graph.schemas import VIEWS
from onnx_ops.graph.scopes import name_prefix, setting
from onnx_ops.graph.shapes.tensor_info import TensorInfo
from onnx_ops.graph.substitute import Copier

# A linear operator is the transpose of its own transpose, and faster than that spelled out.
# These are linear in their first operand, and the products in each of their first two.
_LINEAR = VIEWS | frozenset(
    (
        "AveragePool Expand Gather GatherElements GlobalAveragePool ReduceMean ReduceSum Resize "
        "Slice Tile Transpose"
    ).split()
)
_PRODUCTS = frozenset(["Conv", "ConvTranspose", "Gemm", "MatMul"])


def tangents(of: Sequence[Tensor], seeds: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The derivative of each of `of`, as each key of `seeds` moves along its value."""
    nodes = ancestors(of)
    path = active_tensors(nodes, seeds) & useful_tensors(of)
    found = {x: assume_shape(v, x.facts.shape) for x, v in seeds.items()}
    errors: dict[Node, OnnxOpsError] = {}
    for node in nodes:
        outputs = [y for y in node.outputs if y in path]
        if not outputs or found.keys().isdisjoint(node.sources):
            continue
        try:
            with setting(name_prefix, f"{node.label}/tangent/"):
                results = _if_linear(node, found) or _transposed_rule(node, outputs, found)
            for y, v in zip(outputs, results, strict=True):
                if v is not None:
                    v = v if v.facts.shape == y.facts.shape else assume_shape(v, y.facts.shape)
                    found[y] = add(found[y], v) if y in found else v
        except OnnxOpsError as error:
            errors[node] = error
            found |= {y: stand_in(y) for y in outputs}  # to find the other blockers
    if errors:
        raise refusal(nodes, errors)
    return [or_zeros(found.get(y), y) for y in of]


def _if_linear(node: Node, found: Mapping[Tensor, Tensor]) -> list[Tensor | None] | None:
    """The tangent of a linear operator or a product: the operator, applied to tangents."""
    if node.domain or is_overridden(node) or node.op_type not in _LINEAR | _PRODUCTS:
        return None
    x, *rest = node.inputs
    if node.output.facts.dtype not in (np.float32, np.float64) or node.output.facts.container:
        return None
    if node.op_type in _LINEAR:
        if x not in found or any(y in found for y in rest) or node.attr("extrapolation_value"):
            return None
        return [same_operator(node, found[node.input], *rest)]
    a, b, *bias = node.operands
    pairs = [(found[a], b)] if a in found else []
    pairs += [(a, found[b])] if b in found else []
    if not pairs:
        return None
    shift = [found[c] for c in bias if c in found]
    first = same_operator(node, *pairs[0], *shift)
    if len(pairs) == 2 and node.op_type == "Gemm":
        return [same_operator(node, *pairs[1], first, beta=1.0)]
    return [reduce(add, (same_operator(node, *pair) for pair in pairs[1:]), first)]


def _transposed_rule(
    node: Node, outputs: Sequence[Tensor], found: Mapping[Tensor, Tensor]
) -> list[Tensor | None]:
    skipped_to = [] if node.custom_vjp is None else node.custom_vjp[0]
    sources = [x for x in dict.fromkeys([*node.sources, *skipped_to]) if x in found]
    refuse_nonlinear_rules(node)
    dummies = list(map(_dummy_cotangent, outputs))
    since = next_serial()
    try:
        seeds: dict[Tensor, Tensor] = {}
        pulled = backward(dict(zip(outputs, dummies, strict=True)), sources, since=node.serial - 1)
        for x, g in zip(sources, pulled, strict=True):
            if g is not None:
                seeds[g] = add(seeds[g], found[x]) if g in seeds else found[x]
    except GradientError as error:
        raise _unwrapped(error, node) from None
    results = backward(seeds, dummies, since=since)
    present = [v for v in results if v is not None]
    cleared = dict(zip(present, _without_dummies(node, present, dummies, since), strict=True))
    return [None if v is None else cleared[v] for v in results]


def _dummy_cotangent(y: Tensor) -> Tensor:
    """Only its shape matters, and that it is not 0, for which a rule may test."""
    if y.facts.container is not None or y.facts.dtype is None:
        return op.Identity(y)
    dtype = np.dtype(np.float32) if is_level(y) else y.dtype
    ones = op.Expand(constant(1, dtype), op.Shape(y))
    return with_facts(ones, TensorInfo(dtype, y.facts.shape))


def _unwrapped(error: GradientError, node: Node) -> OnnxOpsError:
    """The error of a walk over `node` alone, which would otherwise name it twice."""
    inner = [
        GradientError(
            e.cause,
            node=(e.node or "").removesuffix(str(node)).removesuffix(" in "),
            remedy=e.remedy,
        )
        for e in error.blockers
    ]
    return GradientError(error.cause, blockers=inner) if inner else error


def _without_dummies(
    node: Node, results: Sequence[Tensor], dummies: Sequence[Tensor], since: int
) -> list[Tensor]:
    """`results`, such that the rule need not run on the dummies only to have its sizes read."""
    nodes = made_since(results, since)
    linear = active_tensors(nodes, dummies)
    known = SizeTable([*node.sources, *node.outputs])
    copier = Copier({}, stands_in=True)
    for inner in nodes:
        if (shortcut := _from_sizes(inner, linear, known)) is not None:
            copier.copies |= {old: with_facts(new, old.facts) for old, new in shortcut.items()}
        elif any(x in copier.copies for x in inner.sources):
            copier.copy(inner)
    return list(map(copier, results))


def _from_sizes(node: Node, linear: set[Tensor], known: SizeTable) -> dict[Tensor, Tensor] | None:
    if node.op_type in ("Shape", "Size") and node.input in linear:
        if (shape := node.input.facts.shape) is None or not all(dim in known for dim in shape):
            return None
        sizes = [known[dim] for dim in shape[node.attr("start") : node.attr("end")]]
        return {
            node.output: vector(*sizes) if node.op_type == "Shape" else as_tensor(count_of(sizes))
        }
    if node.op_type == "Scan" and node.extends is not None and linear.issuperset(node.outputs):
        # The states that the rule's own Scan would save, which its transpose takes and ignores.
        saved = node.outputs[len(node.extends.outputs) :]
        steps = node.operands[-1].shape[(node.attr("scan_input_axes") or [0])[-1]]
        shapes = [(steps, *x.shape[1:]) for x in saved if x.facts.shape]
        if len(shapes) == len(saved) and all(dim in known for shape in shapes for dim in shape):
            return {
                x: full([known[dim] for dim in shape], 1, x.dtype)
                for x, shape in zip(saved, shapes, strict=True)
            }
    return None
