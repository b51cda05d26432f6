"""MaxPool's `Indices`, which its gradient reads and which WebGPU's kernel does not make."""

import itertools
import math

import numpy as np

from onnx_ops.autodiff.rules._windows import Window
from onnx_ops.graph import Node, Tensor, arange, op, vector
from onnx_ops.graph.helpers import count_of
from onnx_ops.graph.nodes import as_tensor, constant

# Each element of a window costs three nodes. Larger windows are left to the CPU.
_MOST_TAPS = 49


def max_pool(node: Node) -> list[Tensor] | None:
    """The maxima, and the flat position of the first element in each window that equals one."""
    x, window = node.input, Window.declared(node)
    kernel: list[int] = node.attr("kernel_shape")
    if (
        len(node.outputs) == 1
        or x.facts.dtype != np.float32
        or node.attr("auto_pad").startswith("SAME")
        or node.attr("storage_order")
        or math.prod(kernel) > _MOST_TAPS
    ):
        return None
    y = op.MaxPool(x, **node.attrs)
    taps = np.array([*itertools.product(*map(range, kernel))]) * window.dilations
    winners = _first_equal(x, y, window, taps.tolist())
    sizes, trailing = x.sizes()[2:], range(2, x.rank)
    planes = arange(x.size(0) * x.size(1)).reshape(x.size(0), x.size(1)).unsqueeze(*trailing)
    flat = (planes * count_of(sizes)).astype(np.int32)
    for axis, size in enumerate(sizes):
        starts = arange(y.size(2 + axis)) * window.strides[axis] - window.before[axis]
        starts = starts.astype(np.float32).unsqueeze(*range(1, window.rank - axis))
        position = starts + op.Gather(constant(taps[:, axis], np.float32), winners)
        # Nothing equals the maximum of a window of NaNs, and its index must still be inside.
        inside = op.Clip(position, 0.0, as_tensor(size - 1).astype(np.float32))
        stride = as_tensor(count_of(sizes[axis + 1 :])).astype(np.int32)
        flat = flat + inside.astype(np.int32) * stride
    return [y, flat.astype(np.int64)]


def _first_equal(x: Tensor, y: Tensor, window: Window, taps: list[list[int]]) -> Tensor:
    """For each window, the int32 number of the first of `taps` at which `x` equals `y`."""
    # With `ceil_mode`, the last window may reach past the padding.
    after = [size + stride - 1 for size, stride in zip(window.after, window.strides, strict=True)]
    padded = op.Pad(x, vector(0, 0, *window.before, 0, 0, *after), np.inf)
    first = constant(0.0)
    for number, tap in reversed([*enumerate(taps)]):
        axes = zip(tap, y.sizes()[2:], window.strides, strict=True)
        cuts = (
            slice(start, count * step + (start + 1 - step), step) for start, count, step in axes
        )
        first = op.Where(op.Equal(padded[:, :, *cuts], y), float(number), first)
    return first.astype(np.int32)
