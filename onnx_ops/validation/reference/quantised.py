"""Quantisers, and the operators that compute on their levels. Levels may arrive as floats."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_ops.graph.reading.importer import OWN_DOMAIN
from onnx_ops.validation.reference.dense import sigmoid, softmax
from onnx_ops.validation.reference.fused import DOMAIN, attention, fused_matmul
from onnx_ops.validation.reference.kernels import Call, filled, is_wide, kernel
from onnx_ops.validation.reference.recurrent import recurrent_layer
from onnx_ops.validation.reference.windows import average_pool, conv

_UINT8 = np.dtype(np.uint8)


def spread(values: Any, x: Any, axis: int, block: int = 0) -> Any:
    """A scale or zero point in float64, shaped to broadcast against `x`."""
    values = np.asarray(values, np.float64)
    if values.size == 1:
        return values.reshape(())
    if block:
        return values.take(np.arange(x.shape[axis]) // block, axis)
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.ndim == 1 else values


def real(levels: Any, scale: Any = None, zero: Any = None, axis: int = -1, block: int = 0) -> Any:
    values = levels.astype(np.float64)
    values = values if zero is None else values - spread(zero, levels, axis, block)
    return values if scale is None else values * spread(scale, levels, axis, block)


def _quantised(call: Call, y: Any, scale: Any, zero: Any, usual: Any) -> Any:
    """The levels of `y`, in the type of `zero` or else in the `usual` one."""
    if scale is None:
        return y
    place = call.attrs.get("axis", 1), call.attrs.get("block_size", 0)
    steps, origin = y / spread(scale, y, *place), 0 if zero is None else spread(zero, y, *place)
    return call.levels(steps, origin, usual if zero is None else zero.dtype)


@kernel("QuantizeLinear")
@kernel("QuantizeLinear", domain=DOMAIN)
def quantize(call: Call, x: Any, scale: Any, zero: Any = None) -> Any:
    usual = ir.DataType(call.attrs.get("output_dtype") or ir.DataType.UINT8).numpy()
    return _quantised(call, x, scale, zero, usual)


@kernel("DequantizeLinear")
@kernel("DequantizeLinear", domain=DOMAIN)
def dequantize(call: Call, levels: Any, scale: Any, zero: Any = None) -> Any:
    return real(levels, scale, zero, call.attrs.get("axis", 1), call.attrs.get("block_size", 0))


@kernel("rounded_bias", domain=OWN_DOMAIN)
def rounded_bias(call: Call, bias: Any, step: Any) -> Any:
    """The quantiser of a QDQ file's int32 bias, in its gradient file."""
    return real(call.levels(real(bias) / step, 0, np.dtype(np.int32))) * step


def _coding(x: Any) -> tuple[Any, Any]:
    """The scale and zero point whose 256 levels span zero and all of `x`."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / 255 or 1, x.dtype)
    return scale, np.asarray(np.rint(-low / scale), np.uint8)


@kernel("DynamicQuantizeLinear")
def dynamic_quantize(call: Call, x: Any) -> Any:
    scale, zero = call.constant(_coding(x))
    return call.levels(x / scale, zero.astype(np.float64), _UINT8, clips=False), scale, zero


def _whole(y: Any, *operands: Any) -> Any:
    return y if any(map(is_wide, operands)) else y.astype(np.int32)


@kernel("MatMulInteger")
def matmul_integer(call: Call, a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Any:
    return _whole(real(a, None, a_zero, -2) @ real(b, None, b_zero), a, b)


def _convolved(call: Call, x: Any, w: Any, bias: Any = None) -> Any:
    return conv(replace(call, attrs={"group": 1} | call.attrs), x, w, bias)


@kernel("ConvInteger")
def conv_integer(call: Call, x: Any, w: Any, x_zero: Any = None, w_zero: Any = None) -> Any:
    return _whole(_convolved(call, real(x, None, x_zero), real(w, None, w_zero, 0)), x, w)


@kernel("MatMulIntegerToFloat", domain=DOMAIN)
def matmul_to_float(call: Call, *inputs: Any) -> Any:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = filled(inputs, 7)
    y = real(a, a_scale, a_zero, -2) @ real(b, b_scale, b_zero)
    return y if bias is None else y + bias


@kernel("DynamicQuantizeMatMul", domain=DOMAIN)
def dynamic_matmul(call: Call, x: Any, *inputs: Any) -> Any:
    levels, scale, zero, bias = filled(inputs, 4)
    y = real(*dynamic_quantize(call, x)) @ real(levels, scale, zero)
    return y if bias is None else y + bias


@kernel("DynamicQuantizeLSTM", domain=DOMAIN)
def dynamic_lstm(call: Call, x: Any, w: Any, r: Any, *rest: Any) -> Any:
    """Without the kernel's rounding of its input and its state."""

    def matrix(levels: Any, *coding: Any) -> Any:
        return real(levels, *(c.reshape(len(c), 1, -1) for c in coding)).swapaxes(1, 2)

    layer = replace(
        call, op_type="LSTM", attrs={"input_forget": 0, "direction": "forward"} | call.attrs
    )
    return recurrent_layer(layer, x, matrix(w, *rest[5:7]), matrix(r, *rest[7:9]), *rest[:5])


@kernel("QAttention", domain=DOMAIN)
def quantised_attention(call: Call, *inputs: Any) -> Any:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = filled(inputs, 9)
    return attention(call, real(x, x_scale, x_zero), real(w, w_scale, w_zero), bias, mask, past)


def _on_images(call: Call, layer: Callable[[Any], Any], x: Any) -> Any:
    if not call.attrs.get("channels_last"):
        return layer(x)
    return np.moveaxis(layer(np.moveaxis(x, -1, 1)), 1, -1)


@kernel("QLinearConv")
@kernel("QLinearConv", domain=DOMAIN)
def quantised_conv(call: Call, *inputs: Any) -> Any:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = filled(inputs, 9)
    weight = real(w, w_scale, w_zero, 0)
    bias = None if bias is None else real(bias, x_scale) * w_scale
    y = _on_images(call, lambda x: _convolved(call, x, weight, bias), real(x, x_scale, x_zero))
    return _quantised(call, y, scale, zero, x.dtype)


@kernel("QGemm", domain=DOMAIN)
def quantised_gemm(call: Call, *inputs: Any) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = filled(inputs, 9)
    axis = 0 if call.attrs.get("transB") else 1
    y = fused_matmul(call, real(a, a_scale, a_zero), real(b, b_scale, b_zero, axis))
    if bias is not None:
        y = y + call.attrs.get("alpha", 1.0) * real(bias, a_scale) * b_scale
    return _quantised(call, y, scale, zero, a.dtype)


_BINARY = {"QLinearAdd": np.add, "QLinearMul": np.multiply, "QLinearMatMul": np.matmul}


@kernel("QLinearMatMul")
@kernel("QLinearAdd", "QLinearMul", domain=DOMAIN)
def quantised_binary(call: Call, *inputs: Any) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = filled(inputs, 8)
    y = _BINARY[call.op_type](real(a, a_scale, a_zero, -2), real(b, b_scale, b_zero))
    return _quantised(call, y, scale, zero, a.dtype)


def _softmax(call: Call, x: Any) -> Any:
    opset = call.attrs["opset"]
    axis = call.attrs.get("axis", 1 if opset < 13 else -1)
    return softmax(replace(call, op_type="Softmax", opset=opset, attrs={"axis": axis}), x)


_UNARY: dict[str, Callable[[Call, Any], Any]] = {
    "QLinearAveragePool": average_pool,
    "QLinearGlobalAveragePool": lambda call, x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "QLinearLeakyRelu": lambda call, x: np.where(x > 0, x, call.attrs.get("alpha", 0.01) * x),
    "QLinearSigmoid": lambda call, x: sigmoid(x),
    "QLinearSoftmax": _softmax,
}


@kernel(*_UNARY, domain=DOMAIN)
def quantised_unary(call: Call, *inputs: Any) -> Any:
    x, x_scale, x_zero, scale, zero = filled(inputs, 5)
    y = _on_images(call, partial(_UNARY[call.op_type], call), real(x, x_scale, x_zero))
    return _quantised(call, y, scale, zero, x.dtype)


@kernel("QLinearConcat", domain=DOMAIN)
def quantised_concat(call: Call, scale: Any, zero: Any, *inputs: Any) -> Any:
    parts = [real(*inputs[first : first + 3]) for first in range(0, len(inputs), 3)]
    return _quantised(call, np.concatenate(parts, call.attrs["axis"]), scale, zero, inputs[0].dtype)


@kernel("QLinearWhere", domain=DOMAIN)
def quantised_where(call: Call, condition: Any, *inputs: Any) -> Any:
    y = np.where(condition, real(*inputs[:3]), real(*inputs[3:6]))
    return _quantised(call, y, inputs[6], inputs[7], inputs[0].dtype)
