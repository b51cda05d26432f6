"""Layers with their own randomly initialised weights, which the networks share."""

import zlib

import numpy as np

from onnx_ops import graph, ops
from onnx_ops.graph import Tensor


def random_weight(name: str, rows: int, columns: int, scale: float | None = None) -> Tensor:
    """The name seeds the values, so a network is the same each time that it is built."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    values = rng.normal(0, scale or rows**-0.5, (rows, columns))
    return graph.weight(name, values.astype(np.float32))


def dense(name: str, x: Tensor, width: int) -> Tensor:
    inputs = x.shape[-1]
    assert isinstance(inputs, int), "the last axis must be static"
    bias = graph.weight(f"{name}.bias", np.zeros(width, np.float32))
    return x @ random_weight(f"{name}.weight", inputs, width) + bias


def embedding(name: str, ids: Tensor, vocabulary: int, width: int) -> Tensor:
    return random_weight(f"{name}.table", vocabulary, width, scale=1.0)[ids]


def bidirectional_gru(name: str, rows: Tensor, offsets: Tensor, width: int) -> Tensor:
    """`[rows, 2 * width]`: the states of a GRU from each end of each sequence."""
    states = [
        ops.gru(
            dense(f"{name}.{direction}.input", rows, 3 * width),
            offsets,
            random_weight(f"{name}.{direction}.weight", width, 3 * width),
            is_reverse=direction == "backward",
        )
        for direction in ("forward", "backward")
    ]
    return graph.op.Concat(*states, axis=1)
