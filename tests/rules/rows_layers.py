"""Weightless normalisations, dropout, dequantisation, losses and position embeddings."""

import numpy as np

from tests.rules.rows import row, values

X = values(2, 5, 2, 3)
LEVELS = (values(3, 5) * 50).astype(np.int8)
SCORES, TARGETS, WEIGHTS = values(2, 4, 3), np.array([[0, 3, 1], [1, 2, 0]]), values(4, low=0.5)
HEADS, POSITIONS = values(2, 2, 3, 4), np.array([[0, 4, 4], [2, 1, 0]])

ROWS = [
    row("LRN", X, size=3, alpha=0.9, beta=0.6, bias=1.5),
    row("LRN", X, size=7, alpha=2.0),
    row("LRN", X, size=1, alpha=2.0),
    row("LpNormalization", X),
    row("LpNormalization", X, axis=1, p=1),
    row("MeanVarianceNormalization", X),
    row("MeanVarianceNormalization", X, axes=[1, -1]),
    row("Dropout", X, np.float32(0.3), outputs=2),
    row("Dropout", X, np.float32(0.3), np.bool_(False)),
    row("DequantizeLinear", LEVELS, np.float32(0.02), np.int8(3)),
    row("DequantizeLinear", LEVELS, values(3), np.int8([3, 0, -2]), axis=-2),
    row("DequantizeLinear", LEVELS, values(3, 3), opset=21, block_size=2),
    *(
        row(loss, SCORES, TARGETS, *weights, reduction=reduction, **ignored)
        for loss in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for reduction, weights, ignored in (
            ("none", [], {}),
            ("sum", [WEIGHTS], {}),
            ("mean", [], {"ignore_index": 1}),
            ("mean", [WEIGHTS], {"ignore_index": 1}),
        )
    ),
    row(
        "SoftmaxCrossEntropyLoss",
        values(3, 4),
        np.array([2, -100, 0]),
        outputs=2,
        ignore_index=-100,
    ),
    row("RotaryEmbedding", HEADS, values(5, 2), values(5, 2, seed=1), POSITIONS, opset=23),
    row(
        "RotaryEmbedding", HEADS, values(2, 3, 2), values(2, 3, 2, seed=1), opset=23, interleaved=1
    ),
    row(
        "RotaryEmbedding",
        values(2, 3, 12),
        values(5, 2),
        values(5, 2, seed=1),
        POSITIONS,
        opset=23,
        num_heads=2,
        rotary_embedding_dim=4,
    ),
]
