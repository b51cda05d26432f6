"""Attention and MultiHeadAttention, without a cache, as onnxruntime's CPU kernels compute them."""

import numpy as np

from onnx_ops.errors import GraphError
from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.helpers import arange
from onnx_ops.graph.nodes import Node, Tensor, as_tensor

# A mask's value beyond this leaves nothing of a score that it is added to.
_ABSORBING = -(2.0**40)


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
    scores = _masked(node, scores, mask, bias)
    mixed = (op.Softmax(scores, axis=-1) @ value).transpose(0, 2, 1, 3)
    return mixed.reshape(query.size(0), query.size(2), parts[2].size(2))


def _masked(node: Node, scores: Tensor, mask: Tensor | None, bias: Tensor | None) -> Tensor:
    """The kernel only lowers a hidden score, so a query whose keys are all hidden still attends."""
    offsets, absorbed = as_tensor(0, scores.dtype), None
    if mask is not None:
        hidden, value = _hidden_keys(mask, scores), node.attr("mask_filter_value", -10000.0)
        offsets = op.Where(hidden, as_tensor(value, scores.dtype), offsets)
        absorbed = hidden if value < _ABSORBING else None
    if node.attr("unidirectional") == 1:
        queries = arange(scores.size(2)).unsqueeze(1)
        # The last query sees every key, also where there are more keys than queries.
        future = (arange(scores.size(3)) > queries) & (queries < scores.size(2) - 1)
        offsets = op.Where(future, np.finfo(scores.dtype).min, offsets)
        absorbed = future if absorbed is None else absorbed | future
    if absorbed is not None and (mask is not None or bias is not None):
        # In a row of only such values no score has a say, so none may get a gradient.
        scores = op.Where(absorbed, 0, scores)
        if bias is not None:
            bias = op.Where(absorbed & (bias > _ABSORBING), 0, bias)
    if mask is not None or absorbed is not None:
        bias = offsets if bias is None else bias + offsets
    return scores if bias is None else scores + bias


def _hidden_keys(mask: Tensor, scores: Tensor) -> Tensor:
    """Which keys are masked out, to broadcast against the scores."""
    if mask.rank == 1:  # where each sequence ends, and only at twice that length where each starts
        batch, steps = scores.size(0), arange(scores.size(3))
        bounds = op.Concat(mask, mask, axis=0).astype(np.int64).unsqueeze(1, 2, 3)
        has_starts = op.Equal(as_tensor(mask.size(0)), 2 * batch)
        return (steps >= bounds[:batch]) | (has_starts & (steps < bounds[batch : 2 * batch]))
    if mask.rank > 3:
        raise GraphError("a mask of rank 4 is not supported")
    hidden = mask <= 0
    if mask.rank == 2:  # Attention ignores a mask that has one value for all keys
        is_whole = op.Equal(op.Shape(mask), vector(scores.size(0), scores.size(3)))
        hidden = hidden & is_whole[0] & is_whole[1]
    return hidden.unsqueeze(*range(1, 5 - mask.rank))
