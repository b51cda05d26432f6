"""The fused operators that onnxruntime's optimiser leaves in published files."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from onnx_ops.validation.reference.dense import gelu, sigmoid, standardise
from onnx_ops.validation.reference.kernels import Call, filled, kernel
from onnx_ops.validation.reference.windows import conv

DOMAIN = "com.microsoft"
# What FusedConv and FusedGemm can end with, as functions of the result and of the parameters.
_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "Identity": lambda y: y,
    "Relu": lambda y: np.maximum(y, 0),
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "Clip": np.clip,
    "LeakyRelu": lambda y, alpha=0.01: np.where(y > 0, y, alpha * y),
    "HardSigmoid": lambda y, alpha=0.2, beta=0.5: np.clip(alpha * y + beta, 0, 1),
    "Elu": lambda y, alpha=1.0: np.where(y > 0, y, alpha * np.expm1(y)),
    "Selu": lambda y, alpha=1.6732632, gamma=1.050701: gamma * _ACTIVATIONS["Elu"](y, alpha),
    "Softplus": lambda y: np.logaddexp(y, 0),
    "Softsign": lambda y: y / (1 + np.abs(y)),
    "ThresholdedRelu": lambda y, alpha=1.0: np.where(y > alpha, y, 0),
}


@kernel("Gelu", "BiasGelu", "FastGelu", domain=DOMAIN)
def bias_gelu(call: Call, x: Any, bias: Any = None) -> Any:
    shifted = x if bias is None else x + bias
    return gelu(shifted.astype(np.float64), "tanh" if call.op_type == "FastGelu" else "none")


@kernel("QuickGelu", domain=DOMAIN)
def quick_gelu(call: Call, x: Any) -> Any:
    return x * sigmoid(call.attrs.get("alpha", 1.702) * x)


@kernel("FusedMatMul", "TransposeMatMul", domain=DOMAIN)
def fused_matmul(call: Call, a: Any, b: Any) -> Any:
    def arranged(x: Any, side: str) -> Any:
        x = np.moveaxis(x, 0, -2) if call.attrs.get(f"transBatch{side}") else x
        return x.swapaxes(-1, -2) if call.attrs.get(f"trans{side}") and x.ndim > 1 else x

    return call.attrs.get("alpha", 1.0) * (arranged(a, "A") @ arranged(b, "B"))


@kernel("FusedGemm", domain=DOMAIN)
def fused_gemm(call: Call, a: Any, b: Any, c: Any = None) -> Any:
    y, prefix = fused_matmul(call, a, b), "activation_"
    y = y if c is None else y + call.attrs.get("beta", 1.0) * c
    numbers = {k.removeprefix(prefix): v for k, v in call.attrs.items() if k.startswith(prefix)}
    return _ACTIVATIONS[call.attrs.get("activation", "Identity")](y, **numbers)


@kernel("FusedConv", domain=DOMAIN)
def fused_conv(call: Call, x: Any, w: Any, bias: Any = None, addend: Any = None) -> Any:
    y = conv(replace(call, attrs={"group": 1} | call.attrs), x, w, bias)
    activation = _ACTIVATIONS[call.attrs.get("activation", "Identity")]
    return activation(y if addend is None else y + addend, *call.attrs.get("activation_params", []))


@kernel("EmbedLayerNormalization", domain=DOMAIN)
def embed_layer_norm(call: Call, *inputs: Any) -> Any:
    tokens, segments, words, places, kinds, scale, bias, mask, positions = filled(inputs, 9)
    total = words[tokens] + places[np.arange(tokens.shape[1]) if positions is None else positions]
    total = total if segments is None else total + kinds[segments]
    unit, _, _ = standardise(total, (-1,), call.attrs.get("epsilon", 1e-12))
    lengths = np.zeros(len(tokens)) if mask is None else (mask == 1).sum(1)
    return unit * scale + bias, lengths.astype(np.int32), total


@kernel("Attention", domain=DOMAIN)
def attention(call: Call, *inputs: Any) -> Any:
    x, weights, bias, mask, past, score_bias, _ = filled(inputs, 7)
    if past is not None or call.outputs > 1 or call.attrs.get("do_rotary"):
        raise NotImplementedError("it has a cache or rotary embeddings")
    packed = x @ weights if bias is None else x @ weights + bias
    widths = call.attrs.get("qkv_hidden_sizes")
    parts = np.split(packed, np.cumsum(widths[:2]) if widths else 3, axis=2)
    return _attend(call, parts, mask, score_bias)


@kernel("MultiHeadAttention", domain=DOMAIN)
def multi_head_attention(call: Call, *inputs: Any) -> Any:
    *parts, bias, mask, score_bias = filled(inputs[:6], 6)
    has_cache = call.outputs > 1 or any(x is not None for x in inputs[6:])
    if has_cache or any(np.ndim(x) != 3 for x in parts):
        raise NotImplementedError("it has a cache or packed inputs")
    if bias is not None:
        biases = np.split(bias, np.cumsum([x.shape[2] for x in parts[:2]]))
        parts = [x + part for x, part in zip(parts, biases, strict=True)]
    return _attend(call, parts, mask, score_bias)


def _attend(call: Call, parts: list[Any], mask: Any, bias: Any) -> Any:
    """As the CPU kernel, where a hidden score is only lowered, and the last query sees all keys."""
    heads = call.attrs["num_heads"]
    query, key, value = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in parts)
    batch, _, queries, width = query.shape
    offsets = np.zeros((batch, 1, queries, key.shape[2]), query.dtype)
    if mask is not None:
        hidden = _hidden_keys(mask, batch, key.shape[2])
        offsets[np.broadcast_to(hidden, offsets.shape)] = call.attrs.get("mask_filter_value", -1e4)
    if call.attrs.get("unidirectional") == 1:
        for row in range(queries - 1):
            offsets[:, :, row, row + 1 :] = np.finfo(np.float32).min
    scores = query @ key.swapaxes(2, 3) * (call.attrs.get("scale") or width**-0.5)
    scores = scores + (offsets if bias is None else offsets + bias)
    powers = np.exp(scores - scores.max(3, keepdims=True))
    mixed = powers / powers.sum(3, keepdims=True) @ value
    return mixed.swapaxes(1, 2).reshape(batch, queries, -1)


def _hidden_keys(mask: Any, batch: int, keys: int) -> Any:
    if mask.ndim == 1:
        steps, bounds = np.arange(keys), mask.reshape(-1, 1, 1, 1)
        return (steps >= bounds[:batch]) | (
            steps < (bounds[batch:] if len(mask) == 2 * batch else 0)
        )
    if mask.ndim == 2:
        return mask[:, None, None] <= 0 if mask.shape == (batch, keys) else False
    return mask[:, None] <= 0


@kernel("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_layer_norm(call: Call, x: Any, skip: Any, scale: Any, *rest: Any) -> Any:
    centre = call.op_type == "SkipLayerNormalization"
    beta, bias, *_ = (*rest, None, None) if centre else (None, *rest, None)
    total = x + skip if bias is None else x + skip + bias
    unit, mean, inverse = standardise(total, (-1,), call.attrs.get("epsilon", 1e-12), centre)
    y = unit * scale if beta is None else unit * scale + beta
    return y, mean + 0 * inverse, inverse, total
