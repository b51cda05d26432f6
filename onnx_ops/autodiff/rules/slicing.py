"""Slice and Pad, each of which undoes the other."""

import numpy as np

from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.autodiff.rules._routing import (
    add_along,
    pad_axes,
    route_back,
    same_operator,
    with_size,
)
from onnx_ops.autodiff.walk import wanted
from onnx_ops.graph import Node, Size, Tensor, arange, full, op, reshape_like, vector, zeros_like


def _static_axes(x: Tensor, axes: Tensor | None, count: Size) -> list[int] | None:
    """The axes that an optional input names, by default the first `count`, if they are known."""
    if axes is None:
        return list(range(count)) if isinstance(count, int) else None
    if axes.constant is None:
        return None
    return [int(axis) % x.rank for axis in axes.constant]


def _item(values: Tensor, index: int) -> Size:
    item = values[index].astype(np.int64)
    return item if item.constant is None else int(item.constant)


@vjp("Slice")
def slice_(node: Node, g: Tensor) -> Tensor:
    x, starts, ends = node.operands[:3]
    axes = _static_axes(x, node.optional(3), starts.size(0)) if x.facts.shape else None
    if axes is None:
        return route_back(lambda positions: op.Slice(positions, *node.inputs[1:]), x, g)
    steps = node.optional(4)
    margins = {}
    for index, axis in enumerate(axes):
        start, size = _item(starts, index), x.size(axis)
        step = 1 if steps is None else _item(steps, index)
        if step == 1:
            before = _clamped(start, size)
            margins[axis] = before, size - node.output.size(axis) - before
        else:
            g = _spread(g, axis, arange(size)[start : _item(ends, index) : step], size)
    return pad_axes(g, margins)


def _clamped(start: Size, size: Size) -> Size:
    """Where a slice of step 1 really starts."""
    if isinstance(start, Tensor):
        return op.Min(op.Max(op.Where(start < 0, start + size, start), 0), size)
    if isinstance(size, int):
        return slice(start, None).indices(size)[0]
    if start == 0:
        return 0
    return op.Min(size, start) if start > 0 else op.Max(size + start, 0)


def _spread(g: Tensor, axis: int, taken: Tensor, size: Size) -> Tensor:
    """The slices of `g` at the distinct positions `taken` of an axis, with zeros between."""
    count = taken.size(0)
    sources = op.ScatterElements(full([size], -1, np.int64), taken, arange(count))
    padded = pad_axes(g, {axis: (0, 1)})
    if axis < g.rank - 1:
        return op.Gather(padded, sources, axis=axis)
    # On the last axis, Gather is eight times as slow.
    return op.GatherElements(
        padded, op.Expand(sources, vector(*with_size(g, axis, size))), axis=axis
    )


@vjp("Pad")
def pad(node: Node, g: Tensor) -> Gradients:
    x, pads = node.operands[:2]
    value, axes = node.optional(2), node.optional(3)
    if node.attr("mode") != "constant":
        return _fold_borders(node, g), None, None
    value_grad = None
    if value is not None and wanted(value):
        border = op.Pad(zeros_like(x), pads, 1, axes)
        value_grad = reshape_like((g * border).sum(), value)
    return op.Pad(g, pads * -1, None, axes), None, value_grad


def _fold_borders(node: Node, g: Tensor) -> Tensor:
    """Add the reflected, repeated or wrapped borders back to the elements that they copy."""
    x, pads = node.operands[:2]
    given_axes = node.optional(3)
    axes = _static_axes(x, given_axes, x.rank)
    if axes is None or pads.constant is None or (pads.constant < 0).any():
        return route_back(lambda at: same_operator(node, at, pads, None, given_axes), x, g)
    for axis, before, after in zip(axes, *pads.constant.reshape(2, -1).tolist(), strict=True):
        if before or after:
            size = x.size(axis)
            sources = same_operator(node, arange(size), [before, after])
            border = op.Concat(arange(before), arange(after) + (size + before), axis=0)
            inside = op.Slice(g, [before], vector(size + before), [axis])
            g = add_along(inside, axis, sources[border], op.Gather(g, border, axis=axis))
    return g
