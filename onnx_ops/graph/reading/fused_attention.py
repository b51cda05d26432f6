"""onnxruntime's Attention and MultiHeadAttention, without a cache, in standard operators."""

import numpy as np

from onnx_ops.errors import GraphError
from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.helpers import arange, zeros_like
from onnx_ops.graph.nodes import Node, Tensor, as_tensor


def self_attention(node: Node) -> list[Tensor]:
    x, weights = node.operands[:2]
    bias, mask, past, score_bias = map(node.optional, range(2, 6))
    if past is not None or node.attr("do_rotary"):
        raise GraphError("a cache and rotary embeddings are not supported")
    packed = x @ weights if bias is None else x @ weights + bias
    if widths := node.attr("qkv_hidden_sizes"):
        parts = op.Split.all(packed, widths, axis=2)
    else:
        parts = op.Split.all(packed, axis=2, num_outputs=3)
    return [_attend(node, parts, mask, score_bias)]


def multi_head_attention(node: Node) -> list[Tensor]:
    parts = [x for x in node.inputs[:3] if x is not None]
    bias, mask, score_bias = map(node.optional, range(3, 6))
    cached = any(x is not None for x in node.inputs[6:])
    if cached or [x.rank for x in parts] != [3, 3, 3]:
        raise GraphError("a cache and packed inputs are not supported")
    if bias is not None:
        biases = op.Split.all(bias, vector(*(x.size(2) for x in parts)))
        parts = [x + part for x, part in zip(parts, biases, strict=True)]
    return [_attend(node, parts, mask, score_bias)]


def _attend(node: Node, parts: list[Tensor], mask: Tensor | None, bias: Tensor | None) -> Tensor:
    """`parts` are the queries, keys and values, each `[batch, length, heads * width]`."""
    heads = node.attrs["num_heads"]
    query, key, value = (
        x.reshape(x.size(0), x.size(1), heads, x.size(2) // heads).transpose(0, 2, 1, 3)
        for x in parts
    )
    scale = node.attr("scale") or 1 / op.Sqrt(as_tensor(query.size(3)).astype(query.dtype))
    scores = (query * scale) @ key.swapaxes(2, 3)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        hidden = _hidden_keys(mask, key).astype(scores.dtype)
        scores = scores + hidden * node.attr("mask_filter_value", -10000.0)
    if node.attr("unidirectional"):
        future = arange(key.size(2)) > arange(query.size(2)).unsqueeze(1)
        scores = op.Where(future, -np.inf, scores)
    mixed = (op.Softmax(scores, axis=-1) @ value).transpose(0, 2, 1, 3)
    return mixed.reshape(query.size(0), query.size(2), parts[2].size(2))


def _hidden_keys(mask: Tensor, key: Tensor) -> Tensor:
    """Which keys are masked out, to broadcast against the scores."""
    if mask.rank == 1:  # where each sequence ends, and then perhaps where each starts
        batch, steps = key.size(0), arange(key.size(2))
        bounds = op.Concat(mask, zeros_like(mask), axis=0).astype(np.int64).unsqueeze(1, 2, 3)
        return (steps >= bounds[:batch]) | (steps < bounds[batch : 2 * batch])
    if mask.rank > 3:
        raise GraphError("a mask of rank 4 is not supported")
    return (mask <= 0).unsqueeze(*range(1, 5 - mask.rank))
