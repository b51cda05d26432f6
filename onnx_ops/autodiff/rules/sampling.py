"""Operators that read an image at computed positions."""

from onnx_ops.autodiff.registry import lowering, vjp
from onnx_ops.autodiff.rules._interpolation import (
    Taps,
    cubic_taps,
    interpolate,
    linear_taps,
    nearest_taps,
)
from onnx_ops.graph import Node, Size, Tensor, arange, as_tensor, op, reshape_like
from onnx_ops.graph.helpers import as_float, count_of

_GRID_CUBIC_A = -0.75


@lowering("GridSample")
def grid_sample(node: Node) -> Tensor:
    x, grid = node.operands
    rank = x.rank - 2
    # The grid lists the innermost axis first.
    axes = [_grid_taps(node, grid[..., rank - 1 - axis], x.size(2 + axis)) for axis in range(rank)]
    images = arange(x.size(0)).unsqueeze(*range(1, rank + 1))
    return interpolate(x, images, axes).transpose(0, -1, *range(1, rank + 1))


def _grid_taps(node: Node, coordinate: Tensor, size: Size) -> Taps:
    aligned, mode = node.attr("align_corners"), node.attr("mode")
    length = as_float(size, coordinate)
    position = (
        (coordinate + 1) / 2 * (length - 1) if aligned else ((coordinate + 1) * length - 1) / 2
    )
    if mode == "nearest":
        taps = nearest_taps(position)
    else:
        taps = cubic_taps(position, _GRID_CUBIC_A) if "cubic" in mode else linear_taps(position)
    match node.attr("padding_mode"):
        case "zeros":
            return taps.inside(size)
        case "border":
            return taps.clamped(size)
    period = op.Max(as_tensor(2 * (size - aligned)), 1)
    wrapped = taps.indices % period
    return Taps(op.Min(wrapped, period - (1 - aligned) - wrapped), taps.weights)


@lowering("DeformConv")
def deformable_convolution(node: Node) -> Tensor:
    x, kernel, offsets = node.operands[:3]
    bias, mask = node.optional(3), node.optional(4)
    groups, offset_groups = node.attr("group"), node.attr("offset_group")
    batch, channels, *image = x.sizes()
    filters, _, *window = kernel.sizes()
    rank, images, grid = len(image), batch * offset_groups, offsets.sizes()[2:]

    shifts = offsets.reshape(images, *window, rank, *grid)
    axes = []
    for axis, size in enumerate(image):
        shift = op.Gather(shifts, axis, axis=1 + rank)
        position = _regular_positions(node, axis, window, grid).astype(x.dtype) + shift
        axes.append(linear_taps(position).inside(size))
    sources = x.reshape(images, channels // offset_groups, *image)
    columns = interpolate(sources, arange(images).unsqueeze(*range(1, 2 * rank + 1)), axes)
    if mask is not None:
        columns = columns * mask.reshape(images, *window, *grid, 1)

    depth = count_of(kernel.sizes()[1:])
    columns = columns.transpose(0, -1, *range(1, 2 * rank + 1))
    columns = columns.reshape(batch, groups, depth, count_of(grid))
    y = (kernel.reshape(groups, filters // groups, depth) @ columns).reshape(batch, filters, *grid)
    return y if bias is None else y + bias.unsqueeze(*range(1, rank + 1))


def _regular_positions(node: Node, axis: int, window: list[Size], grid: list[Size]) -> Tensor:
    """Where a plain convolution would read along `axis`, to broadcast to `[*window, *grid]`."""
    rank = len(window)
    stride, dilation = ((node.attr(name) or [1] * rank)[axis] for name in ("strides", "dilations"))
    taps: Tensor = (arange(window[axis]) * dilation).unsqueeze(*range(1, 2 * rank - axis))
    corners: Tensor = (arange(grid[axis]) * stride).unsqueeze(*range(1, rank - axis))
    margin: int = (node.attr("pads") or [0] * rank)[axis]
    return taps + corners - margin


@vjp("AffineGrid")
def affine_grid(node: Node, g: Tensor) -> Tensor:
    theta, rank = node.input, g.rank - 2
    spatial = range(1, rank + 1)
    columns = []
    for axis in reversed(spatial):
        steps, length = arange(g.size(axis)).astype(g.dtype), as_float(g.size(axis), g)
        if node.attr("align_corners"):
            coordinate = steps * 2 / op.Max(as_tensor(length - 1, g.dtype), 1) - 1
        else:
            coordinate = (steps * 2 + 1) / length - 1
        columns.append((g * coordinate.unsqueeze(*range(1, g.rank - axis))).sum(spatial))
    stacked = op.Concat(*(column.unsqueeze(2) for column in (*columns, g.sum(spatial))), axis=2)
    return reshape_like(stacked, theta)
