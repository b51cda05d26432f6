"""The gradient of a convolution's input."""

from collections.abc import Sequence

from onnx_ops.autodiff.windows import Window, convolve, spread
from onnx_ops.graph import Size, Tensor


def input_gradient(g: Tensor, weight: Tensor, window: Window, sizes: Sequence[Size]) -> Tensor:
    if max(window.strides) > 1:
        return spread(g, weight, window, sizes)
    before = [span - 1 - size for span, size in zip(window.spans, window.before, strict=True)]
    after = [span - 1 - size for span, size in zip(window.spans, window.after, strict=True)]
    return convolve(g, _mirrored(weight, window), window.with_padding(before, after))


def _mirrored(weight: Tensor, window: Window) -> Tensor:
    """The kernel turned round, with each group's input and output channels swapped."""
    outputs, inputs, *kernel = weight.sizes()
    groups = window.groups
    grouped = weight.reshape(groups, outputs // groups, inputs, *kernel).swapaxes(1, 2)
    swapped = grouped.reshape(groups * inputs, outputs // groups, *kernel)
    return swapped[:, :, *(slice(None, None, None if taps == 1 else -1) for taps in kernel)]
