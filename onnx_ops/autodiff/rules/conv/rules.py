"""Conv and ConvTranspose, each of which is the other's transpose."""

from onnx_ops.autodiff.fusion import can_fuse, fused, fused_gradient
from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.autodiff.rules._windows import Window, at_least_zero, convolve, spatial_sizes
from onnx_ops.autodiff.rules.conv.input_gradient import input_gradient
from onnx_ops.autodiff.rules.conv.weight_gradient import weight_gradient
from onnx_ops.autodiff.walk import wanted
from onnx_ops.graph import Node, Tensor, op


def channel_sums(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.rank)])


@vjp("Conv")
def conv(node: Node, g: Tensor) -> Gradients:
    x, weight, *_ = node.operands
    window = Window.of(node, weight)
    for_x = _for_input(g, x, weight, window) if wanted(x) else None
    if not wanted(weight):
        return for_x, None, channel_sums(g)
    return for_x, *_for_weight_and_bias(g, x, weight, window)


@vjp("ConvTranspose")
def conv_transpose(node: Node, g: Tensor) -> Gradients:
    x, weight, *_ = node.operands
    window = _transposed_window(node, Window.declared(node, weight))
    for_weight = _for_weight_and_bias(x, g, weight, window)[0] if wanted(weight) else None
    return convolve(g, weight, window), for_weight, channel_sums(g)


def _for_input(g: Tensor, x: Tensor, weight: Tensor, window: Window) -> Tensor:
    if not window.is_depthwise(weight) or not can_fuse(g, x) or not (attrs := window.native_attrs):
        return input_gradient(g, weight, window, x.sizes()[2:])

    def body(g: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
        return input_gradient(g, weight, window, spatial_sizes(x, sizes))

    return fused("DepthwiseConvInputGrad", body, g, weight, op.Shape(x, start=2), **attrs)[0]


def _for_weight_and_bias(g: Tensor, x: Tensor, weight: Tensor, window: Window) -> list[Tensor]:
    def body(g: Tensor, x: Tensor) -> list[Tensor]:
        return [weight_gradient(x, g, window), channel_sums(g)]

    is_dense, attrs = window.groups == 1, window.native_attrs
    if attrs is None or not (is_dense or window.is_depthwise(weight)):
        return body(g, x)
    name = "ConvWeightGrad" if is_dense else "DepthwiseConvWeightGrad"
    return fused_gradient(name, body, g, [x], **attrs)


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
