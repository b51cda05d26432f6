"""Masks and safe divisions for elementwise rules."""

import math
from collections.abc import Callable

import numpy as np

from onnx_ops.graph import Node, Tensor, op


def indicator(condition: Tensor, like: Tensor) -> Tensor:
    """1 where `condition` holds, else 0. Multiplying by it is four times as fast as Where."""
    return condition.astype(like.dtype)


def ratio_or_zero(above: Tensor, below: Tensor) -> Tensor:
    """`above / below` where `below` is positive, and 0 where it is 0 or NaN."""
    return above / op.Where(below > 0, below, math.inf)


def ratio_unless_unused(g: Tensor, below: Tensor) -> Tensor:
    """`g / below`, but 0 for 0 / 0: a pole that nothing depends on must not make a NaN."""
    return g / (below + indicator(op.Equal(below, 0) & op.Equal(g, 0), g))


def product_of_others(
    x: Tensor, product: Callable[[Tensor], Tensor], total: Callable[[Tensor], Tensor]
) -> Tensor:
    """For each element, the product of the others in its group, also where some are zero.

    `product` and `total` reduce each group, to a shape that broadcasts against `x`.
    """
    is_zero = op.Equal(x, 0)
    nonzero, zero = op.Where(is_zero, 1, x), indicator(is_zero, x)
    other_zeros = total(zero) - zero
    # This is 0, but second derivatives need to know which element it is.
    lone_zero = indicator(op.Equal(other_zeros, 1), x) * (total(zero * x) - zero * x)
    return product(nonzero) / nonzero * (indicator(op.Equal(other_zeros, 0), x) + lone_zero)


def above(x: Tensor, threshold: float, node: Node) -> Tensor:
    """`x` where it exceeds `threshold`, and 0 elsewhere, also for NaN. For a rule of `node`."""
    # ThresholdedRelu is much faster, but has no kernel for float64, nor for CUDA from opset 22 on.
    if x.dtype == np.float32 and node.opset < 22:
        return op.ThresholdedRelu(x, alpha=threshold)
    return op.Where(x > threshold, x, 0)
