"""Conv and ConvTranspose, each of which is the other's transpose."""

from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.autodiff.rules._windows import Window, at_least_zero, convolve
from onnx_ops.autodiff.rules.conv.input_gradient import input_gradient
from onnx_ops.autodiff.rules.conv.weight_gradient import weight_gradient
from onnx_ops.graph import Node, Tensor


def channel_sums(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.rank)])


@vjp("Conv")
def conv(node: Node, g: Tensor) -> Gradients:
    x, weight, *_ = node.operands
    window = Window.of(node, weight)
    return (
        input_gradient(g, weight, window, x.sizes()[2:]),
        weight_gradient(x, g, window),
        channel_sums(g),
    )


@vjp("ConvTranspose")
def conv_transpose(node: Node, g: Tensor) -> Gradients:
    x, weight, *_ = node.operands
    window = _transposed_window(node, Window.declared(node, weight))
    return convolve(g, weight, window), weight_gradient(g, x, window), channel_sums(g)


def _transposed_window(node: Node, window: Window) -> Window:
    """The window of the Conv that takes this node's output back to its input's size."""
    extra = node.attr("output_padding") or [0] * window.rank
    mode = node.attr("auto_pad")
    if not node.attr("output_shape") and not mode.startswith("SAME"):
        after = [size - more for size, more in zip(window.after, extra, strict=True)]
        return window.with_padding(window.before, after)
    cut = [
        (node.input.size(2 + axis) - 1) * stride + span - node.output.size(2 + axis)
        for axis, (span, stride) in enumerate(zip(window.spans, window.strides, strict=True))
    ]
    totals = [at_least_zero(size + more) for size, more in zip(cut, extra, strict=True)]
    before = window.with_total_padding(totals, more_after=mode == "SAME_UPPER").before
    return window.with_padding(before, [a - b for a, b in zip(cut, before, strict=True)])
