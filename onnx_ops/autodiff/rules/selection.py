"""Operators that choose, element by element, between their inputs."""

from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.autodiff.rules._pointwise import indicator
from onnx_ops.graph import Node, Tensor, op


@vjp("Where", broadcasts=True)
def where(node: Node, g: Tensor) -> Gradients:
    # Not a product with a mask: the side that was not chosen must not receive a NaN.
    condition = node.input
    return None, op.Where(condition, g, 0), op.Where(condition, 0, g)


@vjp("Max", "Min", broadcasts=True)
def extremum(node: Node, g: Tensor) -> Gradients:
    winners = [indicator(op.Equal(x, node.output), g) for x in node.operands]
    share = g / sum(winners[1:], winners[0])
    return [share * winner for winner in winners]


@vjp("Clip", broadcasts=True)
def clip(node: Node, g: Tensor) -> Gradients:
    x, y = node.input, node.output
    low, high = node.optional(1), node.optional(2)
    raised, lowered = x < y, x > y
    if low is not None and high is not None:
        crossed = low > high  # the result is then `high` everywhere
        raised, lowered = raised & ~crossed, lowered | crossed
    return [g * indicator(chosen, g) for chosen in (op.Equal(x, y), raised, lowered)]
