"""Multiply by a banded matrix in blocks: at MatMul's speed, and in linear time and memory."""

import numpy as np

from onnx_ops.autodiff.rules._interpolation import Taps
from onnx_ops.autodiff.rules._routing import around, flat, with_size
from onnx_ops.graph import Size, Tensor, arange, full, op

_BLOCK = 8


def times_transposed(g: Tensor, axis: int, taps: Taps, size: Size) -> Tensor:
    """The gradient of reading an axis of length `size` through `taps`, shaped `[outputs, taps]`."""
    readers, matrices = _blocks(taps, size)
    (blocks, run), (outer, outputs, inner) = readers.sizes(), around(g, axis)
    # MatMul is fast only on long rows, so the axis goes to the front and back again.
    if axis == g.rank - 1:
        rows = g.reshape(outer, outputs).transpose(1, 0)[readers]
        result = (matrices @ rows).reshape(blocks * _BLOCK, outer)[:size].transpose(1, 0)
    else:
        rows = g.reshape(outer * outputs, inner)[readers.unsqueeze(2) + arange(outer) * outputs]
        product = matrices @ rows.reshape(blocks, run, outer * inner)
        order = arange(outer).unsqueeze(1) + arange(size) * outer
        result = product.reshape(blocks * _BLOCK * outer, inner)[order]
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
