"""An encoder-decoder with additive attention over ragged source sentences.

`previous[batch, steps]` holds the token before each one that is to be predicted.
"""

import numpy as np
import onnx

from graphs.layers import bidirectional_gru, dense, embedding, random_weight
from onnx_ops import graph, ops
from onnx_ops.graph import Tensor, op

VOCABULARY, WIDTH = 12, 24
LOSS = "cross-entropy"


def attend(query: Tensor, keys: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
    """For each sentence, the mean of its `values`, weighted by how well `keys` suit its query."""
    queries, _ = ops.sequence_expand(query, ref_offsets=offsets)
    scores = op.Tanh(keys + queries) @ random_weight("attention.score", WIDTH, 1)
    weights = ops.sequence_softmax(scores, offsets)
    return ops.sequence_pool(values * weights, offsets, pool_type="sum")


def model() -> onnx.ModelProto:
    source = graph.input("source", np.int64, ["rows"])
    offsets = graph.input("offsets", np.int64, ["batch+1"])
    previous = graph.input("previous", np.int64, ["batch", "steps"])

    words = embedding("source", source, VOCABULARY, WIDTH)
    encoded = bidirectional_gru("encoder", words, offsets, WIDTH)
    keys = dense("attention.keys", encoded, WIDTH)
    start = op.Tanh(dense("start", ops.sequence_pool(encoded, offsets, pool_type="last"), WIDTH))

    def step(state: Tensor, word: Tensor) -> list[Tensor]:
        context = attend(dense("attention.query", state, WIDTH), keys, encoded, offsets)
        gates = dense("decoder.input", op.Concat(word, context, axis=1), 3 * WIDTH)
        state, _, _ = ops.gru_unit(gates, state, random_weight("decoder.weight", WIDTH, 3 * WIDTH))
        return [state, op.Concat(state, context, axis=1)]

    targets = embedding("target", previous.swapaxes(0, 1), VOCABULARY, WIDTH)
    _, decoded = graph.scan(step, [start], [targets])
    log_probs = ops.log_softmax(dense("head", decoded.swapaxes(0, 1), VOCABULARY))
    return graph.build([source, offsets, previous], {"log_probs": log_probs}, name="translator")
