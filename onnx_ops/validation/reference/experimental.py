"""The experimental operators that ONNX dropped, and onnxruntime still runs in old opsets."""

from typing import Any

import numpy as np

from onnx_ops.validation.reference.kernels import Call, kernel


@kernel("Affine")
def affine(call: Call, x: Any) -> Any:
    return call.attrs.get("alpha", 1.0) * x + call.attrs.get("beta", 0.0)


@kernel("Crop")
def crop(call: Call, x: Any) -> Any:
    left, top, right, bottom = call.attrs["border"]
    rest = x.shape[2] - top - bottom, x.shape[3] - left - right
    height, width = call.attrs.get("scale") or rest
    return x[:, :, top : top + height, left : left + width]


@kernel("DynamicSlice")
def dynamic_slice(call: Call, x: Any, starts: Any, ends: Any, axes: Any = None) -> Any:
    cuts = [slice(None)] * x.ndim
    for index, axis in enumerate(range(len(starts)) if axes is None else axes):
        cuts[axis] = slice(starts[index], ends[index])
    return x[tuple(cuts)]


@kernel("Scale", "ImageScaler")
def scale(call: Call, x: Any) -> Any:
    bias = np.reshape(call.attrs["bias"], (-1, 1, 1)) if "bias" in call.attrs else 0
    return call.attrs.get("scale", 1.0) * x + bias


@kernel("MemcpyFromHost", "MemcpyToHost")
def copy(call: Call, x: Any) -> Any:
    return x


@kernel("ParametricSoftplus")
def parametric_softplus(call: Call, x: Any) -> Any:
    return call.attrs["alpha"] * np.logaddexp(0, call.attrs["beta"] * x)


@kernel("ScaledTanh")
def scaled_tanh(call: Call, x: Any) -> Any:
    return call.attrs["alpha"] * np.tanh(call.attrs["beta"] * x)


@kernel("ThresholdedRelu")
def thresholded_relu(call: Call, x: Any) -> Any:
    return np.where(x > call.attrs.get("alpha", 1.0), x, 0).astype(x.dtype)


@kernel("MeanVarianceNormalization")
def mean_variance_norm(call: Call, x: Any) -> Any:
    axes = (0, 1, 2, 3) if call.attrs.get("across_channels") else call.attrs.get("axes", (0, 2, 3))
    centred = x - x.mean(tuple(axes), keepdims=True)
    deviation = x.std(tuple(axes), keepdims=True) + 1e-9
    return centred / deviation if call.attrs.get("normalize_variance", 1) else centred
