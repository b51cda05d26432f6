"""Casts, activations and normalisations that onnx.reference rounds to float32 or misreads."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference.ops.op_cast import cast_to

from onnx_ops.validation.reference.kernels import NARROW_FLOATS, Call, is_wide, kernel


@kernel("Cast", "CastLike")
def cast(call: Call, x: Any, like: Any = None) -> Any:
    to = ir.DataType(call.attrs["to"]) if like is None else ir.DataType.from_numpy(like.dtype)
    if is_wide(x) and to.numpy() in NARROW_FLOATS:
        return x
    options = {name: call.attrs[name] for name in ["round_mode"] if name in call.attrs}
    return cast_to(x, to.value, call.attrs.get("saturate", True), **options)  # type: ignore[arg-type]


def erf(x: Any) -> Any:
    return np.fromiter(map(math.erf, x.ravel().data), x.dtype, x.size).reshape(x.shape)


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x / 2 * (1 + erf(x / math.sqrt(2)))


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


kernel("Erf")(lambda call, x: erf(x.astype(np.float64)).astype(x.dtype))
kernel("Gelu")(lambda call, x: gelu(x.astype(np.float64), call.attrs["approximate"]))
kernel("Sigmoid")(lambda call, x: sigmoid(x))
kernel("Identity")(lambda call, x: (x,))


@kernel("Softmax", "LogSoftmax", "Hardmax")
def softmax(call: Call, x: Any) -> Any:
    if x.size == 0:
        return x
    axis, rows = call.attrs["axis"], x
    if call.opset < 13:  # over all the axes from `axis` on
        axis, rows = -1, x.reshape(*x.shape[:axis], -1)
    if call.op_type == "Hardmax":
        result = np.zeros_like(rows)
        np.put_along_axis(result, rows.argmax(axis, keepdims=True), 1, axis)
    else:
        shifted = rows - rows.max(axis, keepdims=True)
        powers = np.exp(shifted)
        total = powers.sum(axis, keepdims=True)
        result = powers / total if call.op_type == "Softmax" else shifted - np.log(total)
    return result.reshape(x.shape)


def standardise(x: Any, axes: tuple[int, ...], epsilon: float, centre: bool = True) -> Any:
    """The standardised values, the mean and the inverse standard deviation."""
    mean = x.mean(axes, keepdims=True) if centre else 0
    deviation = x - mean
    inverse = 1 / np.sqrt(np.square(deviation).mean(axes, keepdims=True) + epsilon)
    return deviation * inverse, mean, inverse


def _per_channel(values: Any, x: Any) -> Any:
    return values.reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim))


@kernel("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(call: Call, x: Any, scale: Any, bias: Any = None) -> Any:
    axes = tuple(range(call.attrs.get("axis", -1) % x.ndim, x.ndim))
    centre = call.op_type == "LayerNormalization"
    unit, mean, inverse = standardise(x, axes, call.attrs.get("epsilon", 1e-5), centre)
    y = unit * scale if bias is None else unit * scale + bias
    return (y, mean, inverse) if centre else (y, inverse)


@kernel("GroupNormalization")
def group_norm(call: Call, x: Any, scale: Any, bias: Any) -> Any:
    groups = x.reshape(len(x), call.attrs["num_groups"], -1)
    unit = standardise(groups, (2,), call.attrs["epsilon"])[0]
    if call.opset >= 21:  # before, scale and bias have one element for each group
        unit = unit.reshape(x.shape)
    return (unit * _per_channel(scale, unit) + _per_channel(bias, unit)).reshape(x.shape)


@kernel("BatchNormalization")
def batch_norm(call: Call, x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
    running = []
    if call.attrs.get("training_mode", call.outputs > 1):
        axes, momentum = (0, *range(2, x.ndim)), call.attrs["momentum"]
        stored, (mean, variance) = (mean, variance), (x.mean(axes), x.var(axes))
        pairs = zip(stored, (mean, variance), strict=True)
        running = [old * momentum + new * (1 - momentum) for old, new in pairs]
    factor = scale / np.sqrt(variance + call.attrs["epsilon"])
    y = (x - _per_channel(mean, x)) * _per_channel(factor, x) + _per_channel(bias, x)
    return (y, *running)


@kernel("LRN")
def local_response_norm(call: Call, x: Any) -> Any:
    size, attrs = call.attrs["size"], call.attrs
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2)] + [(0, 0)] * (x.ndim - 2))
    total = sum(squares[:, start : start + x.shape[1]] for start in range(size))
    return x / (attrs["bias"] + attrs["alpha"] / size * total) ** attrs["beta"]
