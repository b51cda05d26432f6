"""Pools, over windows and over whole images."""

from collections.abc import Sequence

from onnx_ops.autodiff.registry import lowering, vjp
from onnx_ops.autodiff.rules._routing import same_operator
from onnx_ops.autodiff.rules._windows import Window, at_least_zero, convolve, crop, pad, spread
from onnx_ops.graph import Node, Size, Tensor, as_tensor, full, op, reshape_like
from onnx_ops.graph.helpers import as_float, count_of
from onnx_ops.graph.nodes import all_outputs


@vjp("MaxPool")
def max_pool(node: Node, g: Tensor) -> Tensor:
    x = node.input
    if node.attr("storage_order"):
        winners = op.MaxPool.all(x, outputs=2, **node.attrs | {"storage_order": 0})[1]
    else:
        winners = all_outputs(node, 2)[1]
    return to_winners(g, winners, x.sizes())


def to_winners(g: Tensor, winners: Tensor, sizes: Sequence[Size]) -> Tensor:
    """A tensor of `sizes`, in which each element of `g` is added at its flat index in `winners`."""
    zeros = full([count_of(sizes)], 0, g.dtype)
    flat = op.ScatterElements(zeros, winners.reshape(-1), g.reshape(-1), reduction="add")
    return flat.reshape(*sizes)


@vjp("AveragePool")
def average_pool(node: Node, g: Tensor) -> Tensor:
    x, window = node.input, _window(node)
    if window.pads == [0] * 2 * window.rank and not node.attr("ceil_mode"):
        return _to_members(g * _share_without_padding(node, window), x, window)
    # Averaging ones shows which divisor onnxruntime uses at each border.
    ones = full([1, 1, *x.sizes()[2:]], 1, x.dtype)
    steps = zip(window.spans, window.strides, strict=True)
    generous = window.with_padding(window.before, [span + stride for span, stride in steps])
    reached = _within_reach(node, window, ones)
    sums = convolve(reached, full([1, 1, *window.kernel], 1, x.dtype), generous)
    members = op.Max(crop(sums, [0] * window.rank, g.sizes()[2:]), 1)
    shares = _to_members(g * (same_operator(node, ones) / members), x, window)
    return shares if reached is ones else shares * reached


def _within_reach(node: Node, window: Window, ones: Tensor) -> Tensor:
    """`ones`, but 0 in the gap that SAME leaves at the end, where a dilated window is cut."""
    if not node.attr("auto_pad").startswith("SAME") or max(window.dilations) == 1:
        return ones
    axes = zip(ones.sizes()[2:], window.kernel, window.strides, window.before, strict=True)
    gaps = [at_least_zero((n - 1) % stride + 1 - taps + before) for n, taps, stride, before in axes]
    none = [0] * window.rank
    return pad(pad(ones, none, [-gap for gap in gaps]), none, gaps)


def _share_without_padding(node: Node, window: Window) -> Tensor | float:
    """One over an average's divisor. onnxruntime allows a window that is longer than the input."""
    x = node.input
    axes = list(zip(x.sizes()[2:], window.spans, window.strides, strict=True))
    if all(s == 1 or (isinstance(n, int) and isinstance(k, int) and n >= k) for n, k, s in axes):
        return 1 / as_float(count_of(window.kernel), x)
    sizes = [op.Min(as_tensor(size), span) for size, span, _ in axes]
    members = count_of((n + d - 1) // d for n, d in zip(sizes, window.dilations, strict=True))
    average = same_operator(node, full([1, 1, *sizes], 1, x.dtype), auto_pad=None)
    return average / as_float(members, x)


def _window(node: Node) -> Window:
    """For SAME, onnxruntime's pools pad as if they had no dilation."""
    window = Window.declared(node)
    if not (mode := node.attr("auto_pad")).startswith("SAME"):
        return window
    return window.padded_to_keep_size(node.input, window.kernel, mode)


def _to_members(g: Tensor, x: Tensor, window: Window) -> Tensor:
    """Give each element of `x` the sum of `g` over the windows that hold it."""
    batch, channels, *counts = g.sizes()
    sizes = x.sizes()[2:]
    if window.kernel == window.strides and max(window.dilations) == 1:
        blocks = g.unsqueeze(*range(3, 2 + 2 * window.rank, 2))
        repeats = [1, 1, *(n for stride in window.strides for n in (1, stride))]
        covered = [count * stride for count, stride in zip(counts, window.strides, strict=True)]
        tiled = op.Expand(blocks, repeats).reshape(batch, channels, *covered)
        rest = [n + b - c for n, b, c in zip(sizes, window.before, covered, strict=True)]
        return pad(tiled, [-size for size in window.before], rest)
    images = g.reshape(batch * channels, 1, *counts)
    return reshape_like(spread(images, full([1, 1, *window.kernel], 1, g.dtype), window, sizes), x)


@vjp("LpPool")
def lp_pool(node: Node, g: Tensor) -> Tensor:
    x, p = node.input, int(node.attr("p"))
    shares = _to_members(_over_norm(g, node.output, p), x, _window(node))
    return shares * op.Sign(x) * abs(x) ** (p - 1)


@vjp("GlobalLpPool")
def global_lp_pool(node: Node, g: Tensor) -> Tensor:
    x, p = node.input, int(node.attr("p"))
    return _over_norm(g, node.output, p) * op.Sign(x) * abs(x) ** (p - 1)


def _over_norm(g: Tensor, norm: Tensor, p: int) -> Tensor:
    return g / op.Where(norm > 0, norm, 1) ** (p - 1)


@vjp("GlobalAveragePool")
def global_average_pool(node: Node, g: Tensor) -> Tensor:
    x = node.input
    return op.Expand(g / as_float(count_of(x.sizes()[2:]), g), op.Shape(x))


@lowering("GlobalMaxPool")
def global_max_pool(node: Node) -> Tensor:
    return node.input.max(range(2, node.input.rank), keepdims=True)
