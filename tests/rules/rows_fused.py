"""onnxruntime's own operators. Each check compares the lowered forward pass too."""

from functools import partial

import numpy as np

from tests.rules.rows import row, sized, stored, values

contrib = partial(row, domain="com.microsoft")
X, SKIP = values(2, 3, 4), values(2, 3, 4, seed=1)
SCALE, SHIFT, BIAS = (values(4, seed=seed) for seed in range(3))
IMAGE, KERNEL = values(1, 2, 4, 4), stored(values(3, 2, 3, 3, low=-0.5, high=0.5))
TOKENS, SEGMENTS = np.int32([[4, 0, 4], [1, 2, 3]]), np.int32([[0, 0, 1], [0, 1, 1]])
MASK = np.int32([[1, 1, 0], [1, 1, 1]])
PROJECTION = values(4, 12, low=-0.6, high=0.6)
TABLES = stored(values(5, 4)), stored(values(6, 4)), stored(values(2, 4))
AFFINE = stored(SCALE), stored(SHIFT)

ROWS = [
    contrib("Gelu", X),
    contrib("BiasGelu", X, BIAS),
    contrib("FastGelu", X),
    contrib("FastGelu", X, BIAS),
    contrib("QuickGelu", X),
    contrib("QuickGelu", X, alpha=1.0),
    contrib("FusedMatMul", X, values(5, 4), transB=1, alpha=0.5),
    contrib("FusedMatMul", values(4), values(2, 4, 3), transA=1),
    contrib("FusedMatMul", X, values(5, 3, 2), transA=1, transB=1, transBatchA=1, transBatchB=1),
    contrib("TransposeMatMul", X, SKIP, transA=1),
    contrib(
        "FusedGemm", values(3, 4), values(2, 4), values(2), transB=1, beta=0.5, activation="Tanh"
    ),
    contrib("FusedGemm", values(3, 4), values(4, 2), activation="LeakyRelu", activation_alpha=0.3),
    contrib("FusedConv", IMAGE, KERNEL, values(3), values(1, 3, 2, 2), activation="Relu"),
    contrib("FusedConv", IMAGE, KERNEL, activation="Clip", activation_params=[-0.5, 0.7]),
    contrib("FusedConv", IMAGE, KERNEL, activation="HardSigmoid", activation_params=[0.4, 0.3]),
    contrib("SkipLayerNormalization", X, SKIP, SCALE),
    contrib("SkipLayerNormalization", X, values(3, 4), SCALE, SHIFT, BIAS, epsilon=0.1),
    contrib("SkipSimplifiedLayerNormalization", X, SKIP, SCALE, BIAS, epsilon=0.1),
    row("SimplifiedLayerNormalization", X, values(3, 4), opset=14, axis=1, epsilon=0.1),
    row("SimplifiedLayerNormalization", X, SCALE, outputs=2),
    row("LayerNormalization", X, SCALE, SHIFT, opset=12),
    contrib("EmbedLayerNormalization", TOKENS, SEGMENTS, *TABLES, *AFFINE, MASK, outputs=3),
    contrib(
        "EmbedLayerNormalization",
        TOKENS,
        None,
        *TABLES[:2],
        None,
        *AFFINE,
        None,
        TOKENS[:1],
        outputs=2,
    ),
    *(
        contrib("Attention", X, sized(PROJECTION), values(12), mask, num_heads=2)
        for mask in (np.int32([2, 3]), np.int32([3, 2, 1, 0]), MASK)
    ),
    contrib(
        "Attention",
        X,
        PROJECTION[:, :10],
        values(10),
        None,
        None,
        values(1, 2, 3, 3),
        num_heads=2,
        qkv_hidden_sizes=[4, 4, 2],
        unidirectional=1,
        scale=0.4,
    ),
    contrib("MultiHeadAttention", values(2, 2, 4), X, SKIP, values(12), MASK, num_heads=2),
    contrib("MultiHeadAttention", X, SKIP, values(2, 3, 6), num_heads=2, unidirectional=1),
]
