"""A GRU-CTC recogniser: frames of features in, a distribution over tokens for each frame out."""

import numpy as np
import onnx

import onnx_ops
from graphs.layers import bidirectional_gru, dense
from onnx_ops import graph, ops
from onnx_ops.graph import Tensor, op

FEATURES, HIDDEN, CLASSES = 16, 32, 11  # class 0 is the blank
LOSS = onnx_ops.Loss("ctc", layout="time-first", logits_lengths="frame_counts")


def recognise(rows: Tensor, offsets: Tensor) -> dict[str, Tensor]:
    """`log_probs[frames, batch, CLASSES]` and `frame_counts[batch]`, for ragged frames."""
    hidden = op.Tanh(dense("front", rows, HIDDEN))
    hidden = bidirectional_gru("gru", hidden, offsets, HIDDEN)
    logits, frame_counts = ops.sequence_pad(dense("head", hidden, CLASSES), offsets)
    return {"log_probs": ops.log_softmax(logits.swapaxes(0, 1)), "frame_counts": frame_counts}


def model() -> onnx.ModelProto:
    features = graph.input("features", np.float32, ["rows", FEATURES])
    offsets = graph.input("offsets", np.int64, ["batch+1"])
    return graph.build([features, offsets], recognise(features, offsets), name="recogniser")


def padded_model() -> onnx.ModelProto:
    """The same network for padded input, which tools can shuffle and cut along its first axis."""
    features = graph.input("features", np.float32, ["batch", "frames", FEATURES])
    lengths = graph.input("lengths", np.int64, ["batch"])
    outputs = recognise(*ops.sequence_unpad(features, lengths))
    return graph.build([features, lengths], outputs, name="recogniser")
