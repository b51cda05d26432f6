"""The gradient of a convolution's weight."""

from onnx_ops.autodiff.windows import Window, convolve, crop
from onnx_ops.graph import Tensor


def weight_gradient(x: Tensor, g: Tensor, window: Window) -> Tensor:
    return _as_convolution(x, g, window)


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
