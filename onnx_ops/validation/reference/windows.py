"""Convolutions and pools, as one array operation for each tap of the kernel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_ops.validation.reference.kernels import Call, kernel


@dataclass(frozen=True)
class _Axis:
    """One spatial axis: `count` windows slide over `size` elements and their padding."""

    size: int
    count: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the elements."""
        reach = (self.count - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return max(0, reach - self.before - self.size)


def _axes(
    call: Call, sizes: Sequence[int], taps: Sequence[int], transposed: bool = False
) -> list[_Axis]:
    rank, attrs, axes = len(sizes), call.attrs, []
    mode = attrs.get("auto_pad", "NOTSET")
    pads = attrs["pads"] if attrs.get("pads") and mode == "NOTSET" else [0] * 2 * rank
    for index, (size, width) in enumerate(zip(sizes, taps, strict=True)):
        stride = (attrs.get("strides") or [1] * rank)[index]
        dilation = (attrs.get("dilations") or [1] * rank)[index]
        span, before, after = (width - 1) * dilation + 1, pads[index], pads[index + rank]
        if transposed:
            count = size
            full = (count - 1) * stride + span + (attrs.get("output_padding") or [0] * rank)[index]
            size = full - before - after
            if attrs.get("output_shape") or mode.startswith("SAME"):
                shape = attrs.get("output_shape")
                size = shape[index - rank] if shape else min(full, count * stride)
                before = (max(0, full - size) + (mode != "SAME_UPPER")) // 2
        elif mode.startswith("SAME"):
            count = -(-size // stride)
            total = max(0, (count - 1) * stride + span - size)
            before = (total + (mode == "SAME_LOWER")) // 2
            after = total - before
        else:
            # As in onnxruntime, a window that is a little too long still counts: -1 / 2 is 0.
            room = (size + before + after - span) / stride
            count = (math.ceil(room) if attrs.get("ceil_mode") else math.trunc(room)) + 1
            count -= bool(attrs.get("ceil_mode")) and (count - 1) * stride >= size + before
        axes.append(_Axis(size, count, width, stride, dilation, before, after))
    return axes


def _padded(x: Any, axes: Sequence[_Axis], fill: Any) -> Any:
    widths = [(0, 0)] * (x.ndim - len(axes)) + [(axis.before, axis.overhang) for axis in axes]
    return np.pad(x, widths, constant_values=fill) if np.any(widths) else x


def _taps(axes: Sequence[_Axis]) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """For each tap: its index in the kernel, and the padded elements that it meets."""
    for tap in np.ndindex(*(axis.taps for axis in axes)):
        starts = [(at * axis.dilation, axis) for at, axis in zip(tap, axes, strict=True)]
        cuts = [slice(start, start + a.count * a.stride, a.stride) for start, a in starts]
        yield (..., *tap), (..., *cuts)


def _mix(weights: Any, x: Any) -> Any:
    """[group, out, in] times [batch, group, in, ...]."""
    if weights.shape[2] == 1:
        return weights.reshape(weights.shape[:2] + (1,) * (x.ndim - 3)) * x
    flat = np.ascontiguousarray(x).reshape(*x.shape[:3], math.prod(x.shape[3:]))
    mixed = np.ascontiguousarray(weights) @ flat
    return mixed.reshape(mixed.shape[:3] + x.shape[3:])


def _grouped(x: Any, groups: int, axis: int) -> Any:
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _with_bias(y: Any, bias: Any) -> Any:
    y = y.reshape(len(y), y.shape[1] * y.shape[2], *y.shape[3:])
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


@kernel("Conv")
def conv(call: Call, x: Any, w: Any, bias: Any = None) -> Any:
    axes, groups = _axes(call, x.shape[2:], w.shape[2:]), call.attrs["group"]
    x, w = _grouped(_padded(x, axes, 0), groups, 1), _grouped(w, groups, 0)
    y = np.zeros((len(x), *w.shape[:2], *(axis.count for axis in axes)), x.dtype)
    for tap, met in _taps(axes):
        y += _mix(w[tap], x[met])
    return _with_bias(y, bias)


@kernel("ConvTranspose")
def conv_transpose(call: Call, x: Any, w: Any, bias: Any = None) -> Any:
    axes, groups = _axes(call, x.shape[2:], w.shape[2:], transposed=True), call.attrs["group"]
    x, w = _grouped(x, groups, 1), _grouped(w, groups, 0).swapaxes(1, 2)
    y = np.zeros((len(x), *w.shape[:2], *(a.before + a.size + a.overhang for a in axes)), x.dtype)
    for tap, met in _taps(axes):
        y[met] += _mix(w[tap], x)
    kept: Any = (..., *(slice(axis.before, axis.before + axis.size) for axis in axes))
    return _with_bias(y[kept], bias)


def _window_sums(x: Any, axes: Sequence[_Axis]) -> Any:
    padded = _padded(x, axes, 0)
    return sum(padded[met] for _, met in _taps(axes))


@kernel("AveragePool")
def average_pool(call: Call, x: Any) -> Any:
    axes = _axes(call, x.shape[2:], call.attrs["kernel_shape"])
    counted = _padded(np.ones(x.shape[2:], x.dtype), axes, 0)
    if call.attrs.get("count_include_pad"):
        counted[tuple(slice(axis.before + axis.size + axis.after) for axis in axes)] = 1
    return _window_sums(x, axes) / sum(counted[met] for _, met in _taps(axes))


@kernel("LpPool")
def lp_pool(call: Call, x: Any) -> Any:
    axes, p = _axes(call, x.shape[2:], call.attrs["kernel_shape"]), call.attrs["p"]
    return _window_sums(np.abs(x) ** p, axes) ** (1 / p)


@kernel("MaxPool")
def max_pool(call: Call, x: Any) -> Any:
    axes = _axes(call, x.shape[2:], call.attrs["kernel_shape"])
    padded = _padded(x, axes, np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf)
    windows = np.stack([padded[met] for _, met in _taps(axes)])
    if call.outputs == 1:
        return windows.max(0)
    plane = math.prod(x.shape[2:])
    within = np.arange(plane).reshape(
        x.shape[2:], order="F" if call.attrs["storage_order"] else "C"
    )
    starts = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * len(axes)) * plane
    positions = _padded(starts + within, axes, -1)
    candidates = np.stack([positions[met] for _, met in _taps(axes)])
    return windows.max(0), np.take_along_axis(candidates, windows.argmax(0)[None], 0)[0]


@kernel("GlobalMaxPool")
def global_max_pool(call: Call, x: Any) -> Any:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@kernel("GlobalLpPool")
def global_lp_pool(call: Call, x: Any) -> Any:
    p = call.attrs["p"]
    return (np.abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)


@kernel("MaxUnpool")
def max_unpool(call: Call, x: Any, positions: Any, shape: Any = None) -> Any:
    axes = _axes(call, x.shape[2:], call.attrs["kernel_shape"], transposed=True)
    y = np.zeros([*x.shape[:2], *(a.size for a in axes)] if shape is None else shape, x.dtype)
    y.flat[positions.ravel()] = x.ravel()
    return y


@kernel("STFT")
def stft(call: Call, signal: Any, step: Any, window: Any = None, length: Any = None) -> Any:
    """onnxruntime also takes a real signal without its last axis."""
    parts = signal if signal.ndim == 3 else signal[..., None]
    samples = parts[..., 0] if parts.shape[2] == 1 else parts[..., 0] + 1j * parts[..., 1]
    size = len(window) if length is None else length.item()
    frames = np.lib.stride_tricks.sliding_window_view(samples, size, axis=1)[:, :: step.item()]
    spectra = np.fft.fft(frames if window is None else frames * window)
    spectra = spectra[..., : size // 2 + 1] if call.attrs["onesided"] else spectra
    return np.stack([spectra.real, spectra.imag], -1).astype(signal.dtype)
