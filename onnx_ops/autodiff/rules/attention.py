"""ONNX's Attention: its function body, with what onnxruntime's kernel does otherwise."""

from dataclasses import replace

import numpy as np

from onnx_ops.autodiff.expansion import _schema_body
from onnx_ops.autodiff.registry import lowering
from onnx_ops.graph import Node, Tensor, as_tensor, op
from onnx_ops.graph.helpers import assume_shape, fails_if


@lowering("Attention")
def attention(node: Node) -> list[Tensor]:
    inputs, (query, key) = list(node.inputs), node.operands[:2]
    mask, past = node.optional(3), node.optional(4)
    if mask is not None and mask.is_float:
        # To the kernel the lowest number hides a key as -inf does, so a row of them gives zeros.
        inputs[3] = op.Where(mask <= np.finfo(mask.dtype).min, -np.inf, mask)
    if past is not None and node.attr("is_causal"):
        queries, keys, cached = (as_tensor(x.size(-2)) for x in (query, key, past))
        zero = fails_if(
            op.Equal(queries, 1) & (keys > 1) & (cached > 0),
            "Attention: onnxruntime ignores is_causal for one query, a cache and several new keys",
        )
        checked = op.Reshape(query, op.Shape(query) + zero, allowzero=1)
        inputs[0] = assume_shape(checked, query.facts.shape)
    return _schema_body(replace(node, inputs=inputs))
