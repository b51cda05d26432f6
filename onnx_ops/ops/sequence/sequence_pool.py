"""sequence_pool and its gradient."""

from typing import Literal

import numpy as np

from onnx_ops.graph import Tensor, arange, cond, full, op, zeros_like
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.ragged import ragged, ragged_hooks, ragged_numpy

PoolType = Literal["average", "sum", "sqrt", "max", "first", "last"]
# These divide the sum by a power of the length.
_POWERS = {"sum": 0.0, "sqrt": 0.5, "average": 1.0}


@operator(inputs={"x": "float[N,...]", "offsets": "int64[B+1]"}, outputs={"out": "float[B,...]"})
def sequence_pool(
    x: Array, offsets: Array, *, pool_type: PoolType = "average", pad_value: float = 0.0
) -> Array:
    """Reduce each sequence to one row. `sqrt` is the sum over the square root of the length.

    An empty sequence gives `pad_value` for every type. `max` works on each element, and gives the
    whole gradient to the first of tied rows.

    Differences from Paddle: there may be fewer rows than sequences. `max` takes rank 1 too, and
    keeps a NaN from any row, not just the first. `pad_value` is not rounded to float32.
    """
    offsets = ragged_numpy.checked_offsets(offsets, len(x))
    out = np.full((len(offsets) - 1, *x.shape[1:]), pad_value, x.dtype)
    for b, span in enumerate(ragged_numpy.spans(offsets)):
        if not len(rows := x[span]):
            continue
        if pool_type in _POWERS:
            out[b] = rows.sum(0) / len(rows) ** _POWERS[pool_type]
        elif pool_type == "max":
            out[b] = rows.max(0)
        else:
            out[b] = rows[0 if pool_type == "first" else -1]
    return out


@sequence_pool.gradient
def sequence_pool_grad(
    x: Array, offsets: Array, out: Array, out_grad: Array, *, pool_type: PoolType
) -> Array:
    """The gradient of `sequence_pool`. Only `max` reads the values of `x` and `out`."""
    offsets = ragged_numpy.checked_offsets(offsets, len(x))
    x_grad = np.zeros_like(x)
    for b, span in enumerate(ragged_numpy.spans(offsets)):
        if not len(rows := x_grad[span]):
            continue
        if pool_type in _POWERS:
            rows[:] = out_grad[b] / len(rows) ** _POWERS[pool_type]
        elif pool_type == "max":
            winners = np.argmin(x[span] < out[b], axis=0, keepdims=True)
            np.put_along_axis(rows, winners, out_grad[b], axis=0)
        else:
            rows[0 if pool_type == "first" else -1] = out_grad[b]
    return x_grad


@sequence_pool.graph
def _graph(x: Tensor, offsets: Tensor, pool_type: PoolType, pad_value: float) -> Tensor:
    filled = ragged.lengths_of(offsets) > 0
    if pool_type in _POWERS:
        pooled = _scaled(ragged.segment_sum(x, offsets), offsets, pool_type)
    elif pool_type == "max":
        pooled = _max_keeping_nan(x, offsets)
    else:
        ends = x[op.Compress(_end_rows(offsets, pool_type), filled)]
        places = op.CumSum(filled.astype(np.int64), 0) - 1
        return ragged.take(ends, op.Where(filled, places, -1), pad_value)
    if pool_type != "max" and pad_value == 0:
        return pooled
    return op.Where(ragged.column(filled, pooled), pooled, pad_value)


@sequence_pool_grad.graph
def _grad_graph(
    x: Tensor, offsets: Tensor, out: Tensor, out_grad: Tensor, pool_type: PoolType
) -> Tensor:
    if pool_type in _POWERS:
        return ragged.pick(_scaled(out_grad, offsets, pool_type), ragged.sequence_ids(offsets))
    filled = op.Compress(arange(out.size(0)), ragged.lengths_of(offsets) > 0)
    if pool_type == "max":
        return _max_grad(x, offsets, out, out_grad, filled)
    nowhere = full([x.size(0)], -1, np.int64)
    sources = op.ScatterElements(nowhere, _end_rows(offsets, pool_type)[filled], filled)
    return ragged.take(out_grad, sources)


def _max_grad(x: Tensor, offsets: Tensor, out: Tensor, out_grad: Tensor, filled: Tensor) -> Tensor:
    ids = ragged.sequence_ids(offsets)
    reaches = (~(x < ragged.pick(out, ids))).astype(x.dtype)

    def to_first() -> Tensor:
        """Of the rows that reach the maximum, the first is furthest from its sequence's end."""
        to_end = (ragged.pick(offsets[1:], ids) - arange(x.size(0))).astype(x.dtype)
        furthest = ragged.segment_max(reaches * ragged.column(to_end, x), offsets)[filled]
        winners = ragged.column(offsets[1:][filled], x) - furthest.astype(np.int64)
        return op.ScatterElements(zeros_like(x), winners, out_grad[filled])

    # Without ties, a product does it in a third of the time, unless it would make 0 * inf.
    ties = (reaches.sum(0).astype(np.int64) - filled.size(0)).sum()
    plain = op.Equal(ties, 0) & (abs(out_grad.sum()) < np.inf)
    return cond(plain, lambda: reaches * ragged.pick(out_grad, ids), to_first)[0]


def _scaled(rows: Tensor, offsets: Tensor, pool_type: PoolType) -> Tensor:
    if pool_type == "sum":
        return rows
    lengths = op.Max(ragged.lengths_of(offsets), 1).astype(rows.dtype)
    return rows / ragged.column(op.Sqrt(lengths) if pool_type == "sqrt" else lengths, rows)


def _end_rows(offsets: Tensor, pool_type: PoolType) -> Tensor:
    return offsets[:-1] if pool_type == "first" else offsets[1:] - 1


def _max_keeping_nan(x: Tensor, offsets: Tensor) -> Tensor:
    """onnxruntime's maxima can pass over a NaN, so NaNs are looked for if the total shows one."""
    maxima = ragged.segment_max(x, offsets)

    def with_nan() -> Tensor:
        counts = ragged.segment_sum(op.IsNaN(x).astype(np.int32), offsets)
        return op.Where(counts > 0, np.nan, maxima)

    return cond(op.IsNaN(x.sum()), with_nan, lambda: maxima)[0]


sequence_pool.guards(ragged_hooks.check_offsets)
sequence_pool_grad.guards(ragged_hooks.check_offsets)
sequence_pool.sampler(ragged_hooks.sample_offsets)
