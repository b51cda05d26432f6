"""The shapes of Attention's outputs. ONNX's own inference reads some unknown sizes as 0."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx_ops.graph.shapes.symbols import Shape, Symbol, product, quotient
from onnx_ops.graph.shapes.tensor_info import TensorInfo


def output_shapes(
    attrs: Mapping[str, Any], inputs: Sequence[TensorInfo | None]
) -> list[Shape | None]:
    """Those of the result, the present keys and values, and the scores."""
    query, key, value = (None if x is None else x.shape for x in inputs[:3])
    if query is None or key is None or value is None:
        return [None] * 4
    if is_flat := len(query) == 3:
        query = _by_head(query, attrs["q_num_heads"])
        key, value = (_by_head(shape, attrs["kv_num_heads"]) for shape in (key, value))
    (batch, heads, queries, _), (_, groups, keys, width) = query, key
    if len(inputs) > 4 and inputs[4] is not None:
        past = inputs[4].shape and inputs[4].shape[2]
        keys = keys + past if isinstance(keys, int) and isinstance(past, int) else Symbol()
    return [
        (batch, queries, product([heads, value[3]])) if is_flat else (*query[:3], value[3]),
        (batch, groups, keys, width),
        (batch, groups, keys, value[3]),
        (batch, heads, queries, keys),
    ]


def _by_head(shape: Shape, heads: int) -> Shape:
    width = quotient(shape[2:], [heads])
    return shape[0], heads, shape[1], Symbol() if width is None else width
