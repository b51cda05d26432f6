"""sequence_conv and its gradient."""

from collections.abc import Iterator

import numpy as np

from onnx_ops.errors import GraphError
from onnx_ops.graph import Tensor, arange, as_tensor, fails_if, op
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.framework.sampling import Draw
from onnx_ops.ops.ragged import ragged, ragged_hooks, ragged_numpy


@operator(
    inputs={"x": "float[N,D]", "offsets": "int64[B+1]", "filter": "float[KD,M]"},
    outputs={"out": "float[N,M]"},
)
def sequence_conv(
    x: Array,
    offsets: Array,
    filter: Array,
    *,
    context_length: int = 3,
    context_start: int | None = None,
) -> Array:
    """A convolution along each sequence: `out[t] = sum_k x[t + context_start + k] @ filter_k`.

    `filter` stacks the `context_length` matrices `filter_k` of shape `[D,M]`. Rows outside a row's
    own sequence count as zero. `context_start` defaults to `-(context_length // 2)`.

    Differences from Paddle: float64 works. The gradient works for a window that lies wholly in the
    past, and the filter's is right for sequences no longer than `context_start`.
    """
    out: Array = _numpy_windows(x, offsets, _shifts(context_length, context_start)) @ filter
    return out


@sequence_conv.gradient
def sequence_conv_grad(
    x: Array,
    offsets: Array,
    filter: Array,
    out_grad: Array,
    *,
    context_length: int,
    context_start: int | None,
) -> tuple[Array, Array]:
    """The gradients of `sequence_conv`."""
    shifts = _shifts(context_length, context_start)
    transposed = np.concatenate([tap.T for tap in np.split(filter, context_length)])
    x_grad = _numpy_windows(out_grad, offsets, -shifts) @ transposed
    return x_grad, _numpy_windows(x, offsets, shifts).T @ out_grad


def _shifts(context_length: int, context_start: int | None) -> Array:
    start = -(context_length // 2) if context_start is None else context_start
    return start + np.arange(context_length)


def _numpy_windows(rows: Array, offsets: Array, shifts: Array) -> Array:
    positions = ragged_numpy.positions(ragged_numpy.checked_offsets(offsets, len(rows)))
    lengths = np.diff(offsets)[ragged_numpy.sequence_ids(offsets)]
    taps = np.zeros((len(shifts), *rows.shape), rows.dtype)
    for tap, shift in zip(taps, shifts, strict=True):
        (inside,) = np.nonzero((positions + shift >= 0) & (positions + shift < lengths))
        tap[inside] = rows[inside + shift]
    return np.concatenate(taps, axis=1)


@sequence_conv.graph
def _graph(
    x: Tensor, offsets: Tensor, filter: Tensor, context_length: int, context_start: int | None
) -> Tensor:
    return _windows(x, offsets, _shifts(context_length, context_start)) @ filter


@sequence_conv_grad.graph
def _grad_graph(
    x: Tensor,
    offsets: Tensor,
    filter: Tensor,
    out_grad: Tensor,
    context_length: int,
    context_start: int | None,
) -> tuple[Tensor, Tensor]:
    # Mirrored windows of the cotangent give both gradients, with no scatter.
    windows = _windows(out_grad, offsets, -_shifts(context_length, context_start))
    taps, width, filters = context_length, x.size(1), filter.size(1)
    transposed = filter.reshape(taps, width, filters).swapaxes(1, 2).reshape(taps * filters, width)
    by_tap = (x.swapaxes(0, 1) @ windows).reshape(width, taps, filters).swapaxes(0, 1)
    return windows @ transposed, by_tap.reshape(taps * width, filters)


def _windows(rows: Tensor, offsets: Tensor, shifts: Array) -> Tensor:
    """`[N, K * D]`: the rows at each of the K shifts, side by side."""
    ids, count = ragged.sequence_ids(offsets), rows.size(0)
    # Shifts first, because broadcasting is slow along a short last axis.
    index = arange(count) + shifts[:, None]
    inside = (index >= ragged.pick(offsets, ids)) & (index < ragged.pick(offsets[1:], ids))
    windows = ragged.take(rows, op.Where(inside, index, -1).swapaxes(0, 1))
    return windows.reshape(count, len(shifts) * rows.size(1))


@sequence_conv.guards
@sequence_conv_grad.guards
def _check_filter(x: Tensor, filter: Tensor, context_length: int) -> Iterator[Tensor]:
    if context_length < 1:
        raise GraphError(f"context_length must be positive, not {context_length}")
    demand = "filter must have context_length times as many rows as x has columns"
    differs = ~op.Equal(as_tensor(filter.size(0)), context_length * x.size(1))
    if differs.constant:
        raise GraphError(demand)
    yield fails_if(differs, demand)


sequence_conv.guards(ragged_hooks.check_offsets)
sequence_conv_grad.guards(ragged_hooks.check_offsets)


@sequence_conv.sampler
def _sample(draw: Draw, context_length: int) -> dict[str, Array]:
    draw.sizes["KD"] = max(context_length, 0) * draw.sizes["D"]
    return ragged_hooks.sample_offsets(draw)
