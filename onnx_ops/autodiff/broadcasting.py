"""Undo broadcasts: statically where the shapes prove it, else at run time."""

from onnx_ops.autodiff.products import sum_leading
from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.helpers import arange, assume_shape, full, reshape_like
from onnx_ops.graph.nodes import Tensor


def unbroadcast(g: Tensor, like: Tensor) -> Tensor:
    """Sum `g` over the axes along which `like` was broadcast to it."""
    if like.facts.shape == ():
        return g if g.facts.shape == () else g.sum()
    if g.facts.shape is None or like.facts.shape is None:
        return _without_ranks(g, like)
    extra = g.rank - like.rank
    ones = [axis for axis, size in enumerate(like.shape) if size == 1]
    possible = [
        axis
        for axis, size in enumerate(like.shape)
        if not isinstance(size, int) and size != g.shape[extra + axis]
    ]
    if any(g.shape[extra + axis] != 1 for axis in ones):
        # Axes that are 1 already are summed too: onnxruntime is slow if the last axis is left at 1.
        summed = [*range(extra), *(extra + axis for axis in ones)]
        g = g.sum(summed, keepdims=True).squeeze(*range(extra))
    else:
        g = sum_leading(g, extra)
    if possible:
        same = op.Equal(vector(*map(like.size, possible)), vector(*map(g.size, possible)))
        g = op.ReduceSum(g, op.Compress(vector(*possible), ~same), noop_with_empty_axes=1)
    return assume_shape(g, like.shape)


def _without_ranks(g: Tensor, like: Tensor) -> Tensor:
    have, want = op.Shape(g), op.Shape(like)
    rank = op.Size(have)
    padded = op.Concat(full([rank - op.Size(want)], 1, want.dtype), want, axis=0)
    axes = op.Compress(arange(rank), ~op.Equal(have, padded))
    return reshape_like(op.ReduceSum(g, axes, noop_with_empty_axes=1), like)
