"""The gradient of a convolution's weight, in the form that is fastest for each kind of kernel."""

import itertools
import math

from onnx_ops.autodiff.products import sum_leading
from onnx_ops.autodiff.rules._windows import Window, convolve, crop, pad, static
from onnx_ops.graph import Size, Tensor, arange, op
from onnx_ops.graph.helpers import count_of

# Past this many taps, the forms with a node or two for each tap make the graph too large.
MAX_TAPS = 81
# Below this many channels, a tap's matrix is too thin for a fast product.
FEW_CHANNELS = 8


def weight_gradient(x: Tensor, g: Tensor, window: Window) -> Tensor:
    kernel, channels, filters = static(window.kernel), x.shape[1], g.shape[1]
    if kernel is None or not isinstance(channels, int) or not isinstance(filters, int):
        return _as_convolution(x, g, window)
    if window.groups == 1 and max(kernel) == 1:
        return _pointwise(x, g, window, channels, filters)
    if window.groups == 1 and channels < FEW_CHANNELS and kernel[-1] <= MAX_TAPS:
        return _from_patches(x, g, window, kernel)
    if window.groups == 1 and math.prod(kernel) <= MAX_TAPS:
        return _tap_by_tap(x, g, window, kernel)
    if window.groups == channels == filters and window.rank == 2 and kernel[1] <= MAX_TAPS:
        return _depthwise(x, g, window, kernel)
    return _as_convolution(x, g, window)


def _read_by(tap: int, axis: int, window: Window) -> slice:
    """The positions along one axis of the padded input that a tap reads."""
    start, stride = tap * window.dilations[axis], window.strides[axis]
    later_taps = window.spans[axis] - 1 - start
    return slice(start or None, -later_taps or None, stride if stride > 1 else None)


def _channels_first(x: Tensor) -> Tensor:
    return op.Flatten(x.swapaxes(0, 1), axis=1)


def _images(x: Tensor, rows: Size) -> Tensor:
    """[N, ...] as [N, rows, the rest]."""
    return x.reshape(x.size(0), rows, count_of(x.sizes()[1:]) // rows)


def _pointwise(x: Tensor, g: Tensor, window: Window, channels: int, filters: int) -> Tensor:
    cuts = (_read_by(0, axis, window) for axis in range(window.rank))
    x = pad(x, window.before, window.after)[:, :, *cuts]
    # One product for each image needs no transposed copy, but leaves N weights to add up.
    small_weight = channels * filters <= 128 * (channels + filters)
    if small_weight and any(size != 1 for size in g.shape[2:]):
        total = sum_leading(_images(g, filters) @ _images(x, channels).swapaxes(1, 2))
    else:
        total = op.Gemm(_channels_first(g), _channels_first(x), transB=1)
    return total.reshape(filters, channels, *window.kernel)


def _tap_by_tap(x: Tensor, g: Tensor, window: Window, kernel: list[int]) -> Tensor:
    """With channels last, what a tap reads is a matrix made of long runs of memory."""
    last = pad(x.transpose(0, *range(2, x.rank), 1), window.before, window.after, first_axis=1)
    by_filter, products = _channels_first(g), []
    for tap in itertools.product(*map(range, kernel)):
        read = last[:, *(_read_by(at, axis, window) for axis, at in enumerate(tap))]
        products.append((by_filter @ op.Flatten(read, axis=x.rank - 1)).reshape(1, -1))
    return op.Concat(*products, axis=0).transpose(1, 0).reshape(g.size(1), x.size(1), *kernel)


def _column_shifts(x: Tensor, window: Window, taps: int) -> Tensor:
    """[N, C, ...] as [N, C, taps, ...]: what each tap along the last axis reads."""
    shifts = (x[:, :, None, ..., _read_by(tap, window.rank - 1, window)] for tap in range(taps))
    return op.Concat(*shifts, axis=2)


def _from_patches(x: Tensor, g: Tensor, window: Window, kernel: list[int]) -> Tensor:
    """Lay out all that every tap reads, and take one product for each image."""
    patches = _column_shifts(pad(x, window.before, window.after), window, kernel[-1])
    others = range(window.rank - 1)
    for axis in reversed(others):
        starts = arange(g.size(2 + axis)) * window.strides[axis]
        reads = starts + [[tap * window.dilations[axis]] for tap in range(kernel[axis])]
        patches = op.Gather(patches, reads, axis=3 + axis)
    taps, places = ([first + 2 * axis for axis in others] for first in (3, 4))
    patches = patches.transpose(0, 1, 2, *taps, *places, -1)
    channels, filters = x.size(1), g.size(1)
    total = _images(patches, channels * math.prod(kernel)) @ _images(g, filters).swapaxes(1, 2)
    by_tap = total.sum(0).reshape(channels, kernel[-1], *kernel[:-1], filters)
    return by_tap.transpose(-1, 0, *(2 + axis for axis in others), 1)


def _depthwise(x: Tensor, g: Tensor, window: Window, kernel: list[int]) -> Tensor:
    """Row shifts of `g` times column shifts of `x`: k + k copies serve k * k taps."""
    columns = _column_shifts(pad(x, window.before[1:], window.after[1:], 3), window, kernel[1])
    stride, height = window.strides[0], g.size(2)
    first_rows = [[tap * window.dilations[0]] for tap in range(kernel[0])]
    start = arange(x.size(2)) + window.before[0] - first_rows
    inside = (start >= 0) & op.Equal(start % stride, 0) & (start < height * stride)
    rows = op.Gather(pad(g, [0], [1]), op.Where(inside, start // stride, height), axis=2)
    batch, channels, length = x.size(0), x.size(1), x.size(2) * g.size(3)
    rows, columns = (
        shifts.reshape(batch, channels, taps, length)
        for shifts, taps in zip((rows, columns), kernel, strict=True)
    )
    return (rows @ columns.swapaxes(2, 3)).sum(0).unsqueeze(1)


def _as_convolution(x: Tensor, g: Tensor, window: Window) -> Tensor:
    """Slide `g` over `x`, with the batch in the place of the channels. Fits every window."""
    batch, channels, *spatial = x.sizes()
    groups = window.groups
    grouped = x.reshape(batch, groups, channels // groups, *spatial).swapaxes(0, 2)
    images = grouped.reshape(channels // groups, groups * batch, *spatial)
    swapped = Window(
        g.sizes()[2:], window.dilations, window.strides, window.before, window.after, groups
    )
    taps = convolve(images, g.swapaxes(0, 1), swapped)
    return crop(taps, [0] * window.rank, window.kernel).swapaxes(0, 1)
