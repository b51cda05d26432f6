"""Reductions and running totals."""

from functools import partial

import numpy as np

from onnx_ops.autodiff.registry import vjp
from onnx_ops.autodiff.rules._pointwise import (
    indicator,
    product_of_others,
    ratio_or_zero,
    ratio_unless_unused,
)
from onnx_ops.graph import Node, Size, Tensor, op, reshape_like, zeros_like
from onnx_ops.graph.helpers import as_float, count_of


def _restored(node: Node, reduced: Tensor) -> Tensor:
    """A tensor shaped like the node's output, made to broadcast against its input."""
    axes = node.optional(1)
    if node.attr("keepdims") or axes is None or axes.facts.shape == (0,):
        return reduced
    return op.Unsqueeze(reduced, axes)


def _reduce(node: Node, op_type: str, x: Tensor) -> Tensor:
    """Another reduction over the node's axes, which are kept."""
    noop = node.attr("noop_with_empty_axes")
    result: Tensor = getattr(op, op_type)(x, node.optional(1), noop_with_empty_axes=noop)
    return result


def _spread(node: Node, g: Tensor) -> Tensor:
    if 0 in (node.input.facts.shape or ()):
        return zeros_like(node.input)  # onnxruntime's optimiser drops an Expand from 1 to 0
    return op.Expand(_restored(node, g), op.Shape(node.input))


def _reduced_count(node: Node) -> Size:
    x, axes = node.input, node.optional(1)
    if axes is not None and axes.constant is not None and axes.constant.size:
        return count_of(x.size(int(axis)) for axis in axes.constant.flat)
    return op.Div(op.Size(x), op.Max(op.Size(node.output), 1))


@vjp("ReduceSum")
def reduce_sum(node: Node, g: Tensor) -> Tensor:
    return _spread(node, g)


@vjp("ReduceMean")
def reduce_mean(node: Node, g: Tensor) -> Tensor:
    return _spread(node, g / as_float(_reduced_count(node), g))


@vjp("ReduceMax", "ReduceMin")
def reduce_extremum(node: Node, g: Tensor) -> Tensor:
    winners = indicator(op.Equal(node.input, _restored(node, node.output)), g)
    return winners * (_restored(node, g) / _reduce(node, "ReduceSum", winners))


@vjp("ReduceSumSquare")
def reduce_sum_square(node: Node, g: Tensor) -> Tensor:
    return node.input * _restored(node, g * 2)


@vjp("ReduceL1")
def reduce_l1(node: Node, g: Tensor) -> Tensor:
    return op.Sign(node.input) * _restored(node, g)


@vjp("ReduceL2")
def reduce_l2(node: Node, g: Tensor) -> Tensor:
    return node.input * _restored(node, ratio_or_zero(g, node.output))


@vjp("ReduceLogSum")
def reduce_log_sum(node: Node, g: Tensor) -> Tensor:
    total = reshape_like(_reduce(node, "ReduceSum", node.input), g)
    return _spread(node, ratio_unless_unused(g, total))


@vjp("ReduceLogSumExp")
def reduce_log_sum_exp(node: Node, g: Tensor) -> Tensor:
    # Not exp(x - y): y has lost digits where x is large, and is -inf where all of x is.
    x = node.input
    peak = op.Clip(_reduce(node, "ReduceMax", x), np.finfo(x.dtype).min)
    weights = op.Exp(x - peak)
    return weights * ratio_or_zero(_restored(node, g), _reduce(node, "ReduceSum", weights))


@vjp("ReduceProd")
def reduce_prod(node: Node, g: Tensor) -> Tensor:
    product, total = (partial(_reduce, node, name) for name in ("ReduceProd", "ReduceSum"))
    return _restored(node, g) * product_of_others(node.input, product, total)


def _sum_backwards(node: Node, x: Tensor) -> Tensor:
    """For each input of a running total, the sum of `x` over the outputs that include it."""
    reverse = 1 - node.attr("reverse")
    return op.CumSum(x, node.inputs[1], exclusive=node.attr("exclusive"), reverse=reverse)


@vjp("CumSum")
def cumulative_sum(node: Node, g: Tensor) -> Tensor:
    return _sum_backwards(node, g)


@vjp("CumProd")
def cumulative_product(node: Node, g: Tensor) -> Tensor:
    x, axis = node.operands
    is_zero = op.Equal(x, 0)
    nonzero, zero = op.Where(is_zero, 1, x), indicator(is_zero, x)
    at_nonzero = _sum_backwards(node, g * node.output) / nonzero

    rest = g * op.CumProd(nonzero, axis, **node.attrs)
    zeros_seen = op.CumSum(zero, axis, **node.attrs)
    alone, paired = (rest * indicator(op.Equal(zeros_seen, count), x) for count in (1, 2))
    # The terms with two zeros are 0, but their derivatives are not.
    pairs = paired * op.CumSum(zero * x, axis, **node.attrs)
    at_zero = _sum_backwards(node, alone + pairs) - x * _sum_backwards(node, paired)
    return op.Where(is_zero, at_zero, at_nonzero)
