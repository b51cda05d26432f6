"""Multiply by a banded matrix in blocks: at MatMul's speed, and in linear time and memory."""

import numpy as np

from onnx_ops.autodiff.rules._interpolation import Taps
from onnx_ops.autodiff.rules._routing import flat, with_size
from onnx_ops.graph import Size, Tensor, arange, full, op
from onnx_ops.graph.idioms import count_of

_BLOCK = 8


def times_transposed(g: Tensor, axis: int, taps: Taps, size: Size) -> Tensor:
    """The gradient of reading an axis of length `size` through `taps`, shaped `[outputs, taps]`."""
    readers, matrices = _blocks(taps, size)
    sizes = g.sizes()
    outer, inner = count_of(sizes[:axis]), count_of(sizes[axis + 1 :])
    padded = matrices.size(0) * _BLOCK
    if axis == g.rank - 1:  # Gather and MatMul are fast only on long rows
        rows = g.reshape(outer, sizes[axis]).transpose(1, 0)
        result = (matrices @ rows[readers]).reshape(padded, outer)[:size].transpose(1, 0)
    else:
        rows = g.reshape(outer, sizes[axis], inner)
        result = (matrices @ rows[:, readers]).reshape(outer, padded, inner)[:, :size]
    return result.reshape(*with_size(g, axis, size))


def _blocks(taps: Taps, size: Size) -> tuple[Tensor, Tensor]:
    """The run of outputs that read each block of inputs, and the weights between the two.

    Their shapes are `[blocks, run]` and `[blocks, _BLOCK, run]`.
    """
    outputs, count = taps.indices.size(0), (size + _BLOCK - 1) // _BLOCK
    source, weights = flat(taps.indices), flat(taps.weights)
    reader = flat(op.Expand(arange(outputs).unsqueeze(1), op.Shape(taps.indices)))
    block = op.Div(source, _BLOCK)
    first = op.ScatterElements(full([count], 0, np.int64) + outputs, block, reader, reduction="min")
    offset = reader - first[block]
    run = op.Concat(offset, [-1], axis=0).max() + 1
    empty = full([count * _BLOCK * run], 0, weights.dtype)
    matrices = op.ScatterElements(empty, source * run + offset, weights, reduction="add")
    readers = op.Min(first.unsqueeze(1) + arange(run), outputs - 1)
    return readers, matrices.reshape(count, _BLOCK, run)
