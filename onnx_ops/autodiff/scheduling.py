"""Order the backward pass through its data, so that memory is held no longer than needed.

Of the nodes that are ready, onnxruntime runs those that it has fused last. Left alone, it would
make masks and copies during the forward pass, and leave the weights' gradients to the very end.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from onnx_ops.graph.builder import Tensor, op
from onnx_ops.graph.nodes import MAIN, Node, ancestors, next_serial
from onnx_ops.graph.shapes.symbols import product

_VIEWS = frozenset(["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Shape", "Size"])
_LAYERS = frozenset(["Conv", "ConvTranspose", "Gemm", "MatMul"])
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
    results: Sequence[Tensor], since: int, g: Tensor, forward: set[Tensor]
) -> None:
    """Make the nodes behind `results` that are newer than `since` wait for `g`."""
    if g.facts.container is not None:
        return
    waiting, views = {g}, set[Tensor]()
    for node in ancestors(results, lambda made: made.serial > since):
        early = [x for x in node.operands if (x in forward or x in views) and _is_large(x)]
        if not waiting.isdisjoint(node.sources) and node.op_type not in ("Shape", "Size"):
            waiting.update(node.outputs)
        elif early and node.op_type in _VIEWS:
            views.update(node.outputs)
        elif early and node.scope is MAIN:
            _insert_wait(node, early[0], g)
            waiting.update(node.outputs)


def weight_first(node: Node, gradients: list[Tensor]) -> list[Tensor]:
    """Let a layer's gradient travel on only once its weight's is done, which frees its input."""
    if (
        node.op_type in _LAYERS
        and len(gradients) > 1
        and node.scope is MAIN
        and _is_large(gradients[0])
    ):
        return [_after(gradients[1], gradients[0]), *gradients[1:]]
    return gradients


def _is_large(x: Tensor) -> bool:
    if not x.is_float or x.facts.shape is None or x.rank < 2:
        return False
    size = product(x.shape)
    return not isinstance(size, int) or size > _SMALL


def _after(first: Tensor, x: Tensor) -> Tensor:
    """`x` without a copy, through a Reshape whose target of zeros is computed from `first`."""
    count = op.Size(first)
    count.facts = replace(count.facts, known=None)  # or the target would be written as a literal
    gated = op.Reshape(x, count * ([0] * x.rank))
    gated.facts = x.facts
    return gated


def _insert_wait(reader: Node, x: Tensor, g: Tensor) -> None:
    since = next_serial()
    reader.inputs[reader.inputs.index(x)] = gated = _after(g, x)
    for place, node in enumerate(ancestors([gated], lambda made: made.serial > since), 1):
        node.serial = reader.serial - 0.5 + place / 10
