"""Pooling over regions of interest, with onnxruntime's arithmetic."""

import numpy as np

from onnx_ops.autodiff.registry import lowering
from onnx_ops.autodiff.rules._interpolation import Taps, linear_taps, read_taps
from onnx_ops.autodiff.rules._pointwise import indicator
from onnx_ops.graph import Node, Size, Tensor, arange, constant, op
from onnx_ops.graph.helpers import as_float


def _read_bins(x: Tensor, images: Tensor, rows: Taps, columns: Taps) -> tuple[Tensor, Tensor]:
    """`read_taps` for each bin `[region, row, column]`, from each axis's `[region, bin, tap]`."""
    down = Taps(*(part.unsqueeze(2) for part in rows))
    across = Taps(*(part.unsqueeze(1) for part in columns))
    return read_taps(x, images.astype(np.int64).unsqueeze(1, 2), [down, across])


def _first_largest(candidates: Tensor) -> Tensor:
    """From `[region, row, column, tap, channel]` to the operators' layout."""
    best = op.GatherElements(candidates, op.ArgMax(candidates, axis=3), axis=3)
    return best.squeeze(3).transpose(0, 3, 1, 2)


def _most(counts: Tensor) -> Tensor:
    """The largest of `counts`, and at least 1."""
    return op.Concat(counts.astype(np.int64).reshape(op.Size(counts)), [1], axis=0).max()


@lowering("RoiAlign")
def roi_align(node: Node) -> Tensor:
    x, boxes, images = node.operands
    boxes = boxes * node.attr("spatial_scale")
    rows = _aligned_taps(node, boxes[:, 1], boxes[:, 3], node.attr("output_height"), x.size(2))
    columns = _aligned_taps(node, boxes[:, 0], boxes[:, 2], node.attr("output_width"), x.size(3))
    samples, weights = _read_bins(x, images, rows, columns)
    if node.attr("mode") == "max":
        # The largest weighted tap, as in onnxruntime, and not the largest interpolated value.
        return _first_largest(samples * weights)
    return (samples * weights).sum(3).transpose(0, 3, 1, 2)


def _aligned_taps(node: Node, start: Tensor, end: Tensor, bins: int, size: Size) -> Taps:
    start, end = start.unsqueeze(1, 2), end.unsqueeze(1, 2)
    if node.attr("coordinate_transformation_mode") == "half_pixel":
        start, width = start - 0.5, (end - start) / bins
    else:
        width = op.Clip(end - start, 1) / bins
    ratio = node.attr("sampling_ratio")
    counts = constant(ratio, width.dtype) if ratio > 0 else op.Ceil(width)
    most = ratio if ratio > 0 else _most(counts)
    steps, divisor = arange(most).astype(width.dtype), op.Max(counts, 1)
    # A region with fewer samples than the most repeats its last, which leaves a maximum as it is.
    within = (op.Min(steps, divisor - 1) + 0.5) * width / divisor
    position = start + np.arange(bins)[:, None] * width + within
    length = as_float(size, width)
    share = indicator((position >= -1) & (position <= length) & (counts > 0), width)
    if node.attr("mode") != "max":
        share = share * indicator(steps < counts, width) / divisor
    indices, weights = linear_taps(op.Clip(position, 0, length - 1)).clamped(size)
    shape = (start.size(0), bins, 2 * most)
    return Taps(indices.reshape(*shape), (weights * share.unsqueeze(-1)).reshape(*shape))


@lowering("MaxRoiPool")
def max_roi_pool(node: Node) -> Tensor:
    x, regions = node.operands
    scaled = regions[:, 1:] * node.attr("spatial_scale")
    boxes = op.Sign(scaled) * op.Floor(abs(scaled) + 0.5)  # Round would take halves to even
    height, width = node.attr("pooled_shape")
    rows = _covered_cells(boxes[:, 1], boxes[:, 3], height, x.size(2))
    columns = _covered_cells(boxes[:, 0], boxes[:, 2], width, x.size(3))
    samples, weights = _read_bins(x, regions[:, 0], rows, columns)
    return _first_largest(samples * weights)


def _covered_cells(first: Tensor, last: Tensor, bins: int, size: Size) -> Taps:
    """Each bin's cells, with the last repeated to a common count. An empty bin has weight 0."""
    first, last = first.unsqueeze(1, 2), last.unsqueeze(1, 2)
    width, steps = op.Max(last - first + 1, 1) / bins, np.arange(bins)[:, None]
    low, high = (
        op.Clip(first + edge, 0, as_float(size, width)).astype(np.int64)
        for edge in (op.Floor(width * steps), op.Ceil(width * (steps + 1)))
    )
    cells = op.Min(low + arange(_most(high - low)), high - 1)
    return Taps(cells, op.Expand(indicator(high > low, width), op.Shape(cells))).clamped(size)
