"""The gradient of a convolution's input."""

from collections.abc import Sequence

from onnx_ops.autodiff.rules._windows import Window, convolve, spread
from onnx_ops.graph import Size, Tensor
from onnx_ops.graph.shapes.symbols import product

_LARGE_KERNEL = 2**19


def input_gradient(g: Tensor, weight: Tensor, window: Window, sizes: Sequence[Size]) -> Tensor:
    if max(window.strides) > 1 or _is_slow_to_mirror(weight):
        return spread(g, weight, window, sizes)
    before = [span - 1 - size for span, size in zip(window.spans, window.before, strict=True)]
    after = [span - 1 - size for span, size in zip(window.spans, window.after, strict=True)]
    return convolve(g, _mirrored(weight, window), window.with_padding(before, after))


def _is_slow_to_mirror(weight: Tensor) -> bool:
    """A stored kernel is mirrored once, as the session starts; one that trains, in every step."""
    size = product(weight.shape)
    is_large = isinstance(size, int) and size >= _LARGE_KERNEL and product(weight.shape[2:]) != 1
    return is_large and weight.node is None and weight.data is None


def _mirrored(weight: Tensor, window: Window) -> Tensor:
    """The kernel turned round, with each group's input and output channels swapped."""
    outputs, inputs, *kernel = weight.sizes()
    groups = window.groups
    grouped = weight.reshape(groups, outputs // groups, inputs, *kernel).swapaxes(1, 2)
    swapped = grouped.reshape(groups * inputs, outputs // groups, *kernel)
    return swapped[:, :, *(slice(None, None, None if taps == 1 else -1) for taps in kernel)]
