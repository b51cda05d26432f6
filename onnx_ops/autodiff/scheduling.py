"""Order the backward pass through its data, so that memory is held no longer than needed.

Of the nodes that are ready, onnxruntime runs those that it has fused last. Left alone, it would
make masks and copies during the forward pass, and leave the weights' gradients to the very end.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from onnx_ops.graph.builder import op
from onnx_ops.graph.helpers import full, zeros_like
from onnx_ops.graph.nodes import Node, Tensor, made_since
from onnx_ops.graph.schemas import VIEWS
from onnx_ops.graph.scopes import MAIN, Scope, current_scope
from onnx_ops.graph.shapes.symbols import product
from onnx_ops.graph.substitute import Copier

_LAYERS = frozenset(["Conv", "ConvTranspose", "DepthwiseConv", "Gemm", "MatMul"])
_SMALL = 2**14


def input_dependent(nodes: Iterable[Node]) -> set[Tensor]:
    """The sources and outputs of `nodes` that onnxruntime cannot compute as the session starts."""
    found: set[Tensor] = set()
    for node in nodes:
        found.update(x for x in node.sources if x.node is None and x.data is None)
        if not found.isdisjoint(node.sources):
            found.update(node.outputs)
    return found


def delay_until_cotangent(
    results: Sequence[Tensor], since: int, g: Tensor, forward: set[Tensor], main: Scope = MAIN
) -> list[Tensor]:
    """`results`, with the nodes behind them that are newer than `since` waiting for `g`.

    Only nodes of the scope `main` wait: the main graph, or a function that is inlined there.
    """
    if g.facts.container is not None:
        return list(results)
    waiting, views, copier = {g}, set[Tensor](), Copier({}, stands_in=True)
    for node in made_since(results, since):
        early = [x for x in node.operands if (x in forward or x in views) and _is_large(x)]
        reads_shape, gated = node.op_type in ("Shape", "Size"), None
        if not waiting.isdisjoint(node.sources) and not reads_shape:
            waiting.update(node.outputs)
        elif early and (node.op_type in VIEWS or reads_shape):
            views.update(node.outputs)
        elif early and current_scope.get() is main and node.extends is None:
            gated = node.inputs.index(early[0])
            waiting.update(node.outputs)
        if gated is not None or (copier.copies and node.scope is current_scope.get()):
            inputs = [None if x is None else copier(x) for x in node.inputs]
            if gated is not None:
                inputs[gated] = after(g, copier(early[0]))
            copier.copy(node, inputs)
    return list(map(copier, results))


def weight_first(node: Node, gradients: list[Tensor]) -> list[Tensor]:
    """Let a layer's gradient travel on only once its weight's is done, which frees its input."""
    if (
        node.op_type in _LAYERS
        and len(gradients) > 1
        and node.scope is MAIN
        and _is_large(gradients[0])
    ):
        return [after(gradients[1], gradients[0]), *gradients[1:]]
    return gradients


def _is_large(x: Tensor) -> bool:
    if not x.is_float or x.facts.shape is None or x.rank < 2:
        return False
    size = product(x.shape)
    return not isinstance(size, int) or size > _SMALL


def after(first: Tensor, x: Tensor) -> Tensor:
    """`x` without a copy, through a Reshape whose target of zeros is computed from `first`."""
    count = _count_at_run_time(first)
    gated = op.Reshape(x, count * ([0] * x.rank)) if x.rank else x + (count * 0).astype(x.dtype)
    gated.facts = replace(x.facts, known=None)
    return gated


def zeros_after(first: Tensor, like: Tensor) -> Tensor:
    """Zeros that wait for `first`. onnxruntime would hold those of a fixed shape for good."""
    if not _is_large(like):
        return zeros_like(like)
    zeros = full(op.Shape(like) + _count_at_run_time(first) * 0, 0, like.dtype)
    zeros.facts = replace(like.facts, known=None)
    return zeros


def _count_at_run_time(x: Tensor) -> Tensor:
    count = op.Size(x)
    count.facts = replace(count.facts, known=None)  # or it would be written as a literal
    return count
