"""Masks and safe divisions for elementwise rules."""

import math

from onnx_ops.graph import Tensor, op


def indicator(condition: Tensor, like: Tensor) -> Tensor:
    """1 where `condition` holds, else 0. Multiplying by it is four times as fast as Where."""
    return condition.astype(like.dtype)


def ratio_or_zero(above: Tensor, below: Tensor) -> Tensor:
    """`above / below` where `below` is positive, and 0 where it is 0 or NaN."""
    return above / op.Where(below > 0, below, math.inf)


def ratio_unless_unused(g: Tensor, below: Tensor) -> Tensor:
    """`g / below`, but 0 for 0 / 0: a pole that nothing depends on must not make a NaN."""
    return g / (below + indicator(op.Equal(below, 0) & op.Equal(g, 0), g))
