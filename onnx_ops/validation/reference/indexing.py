"""Gathers, scatters and resizing, which onnx.reference does one element at a time."""

from typing import Any

import numpy as np

from onnx_ops.validation.reference.kernels import Call, kernel

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _along(indices: Any, axis: int) -> tuple[Any, ...]:
    grid = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return tuple(grid)


def _scattered(call: Call, x: Any, where: tuple[Any, ...], updates: Any) -> Any:
    y = x.copy()
    if (reduction := call.attrs.get("reduction", "none")) == "none":
        y[where] = updates
    else:
        _REDUCTIONS[reduction].at(y, where, updates)
    return y


@kernel("GatherElements")
def gather_elements(call: Call, x: Any, indices: Any) -> Any:
    return x[_along(indices, call.attrs["axis"])]


@kernel("ScatterElements", "Scatter")
def scatter_elements(call: Call, x: Any, indices: Any, updates: Any) -> Any:
    return _scattered(call, x, _along(indices, call.attrs["axis"]), updates)


@kernel("ScatterND")
def scatter_nd(call: Call, x: Any, indices: Any, updates: Any) -> Any:
    return _scattered(call, x, tuple(np.moveaxis(indices, -1, 0)), updates)


@kernel("GatherND")
def gather_nd(call: Call, x: Any, indices: Any) -> Any:
    batch = np.indices(indices.shape[:-1], sparse=True)[: call.attrs.get("batch_dims", 0)]
    return x[(*batch, *np.moveaxis(indices, -1, 0))]


@kernel("Pad")
def pad(call: Call, x: Any, pads: Any = None, fill: Any = None, axes: Any = None) -> Any:
    widths = np.zeros((x.ndim, 2), np.int64)
    given = np.reshape(call.attrs["pads"] if pads is None else pads, (2, -1)).T
    widths[slice(None) if axes is None else axes] = given
    added = np.maximum(widths, 0)
    kept = tuple(slice(start, -end or None) for start, end in added - widths)
    if call.attrs["mode"] != "constant":
        return np.pad(x[kept], added, call.attrs["mode"])
    value = call.attrs.get("value", 0) if fill is None else fill.item()
    return np.pad(x, added, constant_values=value)[kept] if x.ndim else x


@kernel("Resize", "Upsample")
def resize(call: Call, x: Any, *rest: Any) -> Any:
    """One axis at a time. Nearest coordinates are float32, so ties round as in onnxruntime."""
    given = [None if t is None or not t.size else t for t in (*rest, None, None, None)]
    roi, scales, sizes = given[:3]
    if call.opset < 11:
        roi, scales = None, call.attrs["scales"] if roi is None else roi
    axes = [axis % x.ndim for axis in call.attrs.get("axes") or range(x.ndim)]
    old = np.array([x.shape[axis] for axis in axes], np.float32)
    if sizes is None:
        sizes = (old * np.asarray(scales, np.float32)).astype(np.int64)
    else:
        scales = sizes.astype(np.float32) / old
        if (policy := call.attrs.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            sizes = np.floor(old * scales + 0.5).astype(np.int64)
    crops = np.reshape([0] * len(axes) + [1] * len(axes) if roi is None else roi, (2, -1)).T
    y, outside = x, np.zeros([1] * x.ndim, bool)
    dtype = np.float32 if call.attrs["mode"] == "nearest" else np.float64
    scales, crops = np.asarray(scales, dtype), crops.astype(dtype)
    for axis, size, scale, crop in zip(axes, sizes, scales, crops, strict=True):
        length = x.shape[axis]
        if size == length and scale == 1 and crop.tolist() == [0, 1]:
            continue
        at = _coordinates(call, length, int(size), scale, crop).astype(np.float64)
        column = [-1 if other == axis else 1 for other in range(x.ndim)]
        if call.attrs["mode"] == "nearest":
            y = y.take(_nearest(call, at, scale).astype(np.int64).clip(0, length - 1), axis)
        else:
            taps, weights = _filter(call, at, length, float(scale))
            y = sum(y.take(t, axis) * w.reshape(column) for t, w in zip(taps, weights, strict=True))
        if call.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            outside = outside | ((at < 0) | (at > length - 1)).reshape(column)
    y = np.where(outside, call.attrs["extrapolation_value"], y) if outside.any() else y
    return y.astype(x.dtype, copy=False)


def _coordinates(call: Call, length: int, size: int, scale: Any, crop: Any) -> Any:
    """Where each output element lies on the input's axis."""
    index = np.arange(size, dtype=scale.dtype)
    centred = (index + 0.5) / scale - 0.5
    match call.attrs.get("coordinate_transformation_mode", "asymmetric"):
        case "asymmetric":
            return index / scale
        case "align_corners":
            return index * (length - 1) / max(size - 1, 1)
        case "pytorch_half_pixel" if size == 1:
            return index
        case "half_pixel_symmetric":
            return centred + length / 2 * (1 - size / (scale * length))
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
        case "tf_crop_and_resize" if size == 1:
            return index + crop.mean() * (length - 1)
        case "tf_crop_and_resize":
            return crop[0] * (length - 1) + index * (crop[1] - crop[0]) * (length - 1) / (size - 1)
    return centred


def _nearest(call: Call, at: Any, scale: float) -> Any:
    match call.attrs.get("nearest_mode", "ceil" if scale < 1 else "floor"):
        case "floor":
            return np.floor(at)
        case "ceil":
            return np.ceil(at)
        case "round_prefer_ceil":
            return np.floor(at + 0.5)
    return np.ceil(at - 0.5)


def cubic_weights(d: Any, a: float) -> Any:
    """The cubic convolution kernel at the distances `d`."""
    near, far = ((a + 2) * d - a - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _filter(call: Call, at: Any, length: int, scale: float) -> tuple[Any, Any]:
    """Input indices and their weights, both [tap, output element]."""
    cubic = call.attrs["mode"] == "cubic"
    squeeze = min(scale, 1) if call.attrs.get("antialias") else 1
    reach = int(np.ceil((1 + cubic) / squeeze))
    taps = np.floor(at).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(taps - at) * squeeze
    weights = cubic_weights(d, call.attrs["cubic_coeff_a"]) if cubic else np.maximum(1 - d, 0)
    if call.attrs.get("exclude_outside"):
        weights = weights * ((taps >= 0) & (taps < length))
    return taps.clip(0, length - 1), weights / weights.sum(0)
