"""A text classifier: convolutions of several widths over each text, and their strongest matches."""

import numpy as np
import onnx

from graphs.layers import dense, embedding, random_weight
from onnx_ops import graph, ops
from onnx_ops.graph import op

VOCABULARY, EMBEDDING, FILTERS, CLASSES = 20, 16, 32, 4
LOSS = "cross-entropy"


def model() -> onnx.ModelProto:
    words = graph.input("words", np.int64, ["rows"])
    offsets = graph.input("offsets", np.int64, ["batch+1"])
    vectors = embedding("words", words, VOCABULARY, EMBEDDING)
    features = []
    for width in (2, 3):
        kernel = random_weight(f"conv{width}.filter", width * EMBEDDING, FILTERS)
        matches = ops.sequence_conv(vectors, offsets, kernel, context_length=width)
        features.append(ops.sequence_pool(op.Tanh(matches), offsets, pool_type="max"))
    logits = dense("head", op.Concat(*features, axis=1), CLASSES)
    return graph.build([words, offsets], {"logits": logits}, name="classifier")
