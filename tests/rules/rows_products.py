"""Matrix products, softmax, arithmetic and attention."""

import itertools

import numpy as np

from onnx_ops.graph import op
from tests.rules.rows import built, row, sized, stored, values

MATMUL_SHAPES = [
    ((3, 4), (4, 2)),
    ((4,), (4,)),
    ((4,), (4, 2)),
    ((3, 4), (4,)),
    ((2, 3, 4), (4,)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (3, 4, 2)),
    ((1, 3, 4), (2, 4, 2)),
]
BROADCASTS = [((2, 3), (2, 3)), ((2, 1, 3), (4, 1)), ((), (2, 3)), ((1, 3), (2, 1))]
HEADS = [sized(values(2, 2, length, 4, seed=seed)) for seed, length in enumerate((3, 5, 5))]
SHARED_HEADS = [sized(values(2, 4, 3, 4)), *HEADS[1:]]
FLAT = [sized(values(2, length, 8, seed=seed)) for seed, length in enumerate((3, 5, 5))]
PAST = [sized(values(2, 2, 2, 4, seed=seed)) for seed in (5, 6)]
ONE_ROW_HIDDEN = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 0, 1]], bool)


def masked_softmax(x):
    weights = op.Softmax(x + np.where(ONE_ROW_HIDDEN, 0, -np.inf))
    return op.Where(op.IsNaN(weights), 0, weights)


ROWS = [
    row("Identity", values(2, 3)),
    row("Neg", values(2, 3)),
    row("Sum", values(2, 1), values(3), values(2, 3)),
    *(
        row(name, values(*a), values(*b, low=0.5, seed=1))
        for name in ("Add", "Sub", "Mul", "Div")
        for a, b in BROADCASTS
    ),
    *(row("MatMul", values(*a), values(*b, seed=1)) for a, b in MATMUL_SHAPES),
    *(
        row(
            "Gemm",
            values(*(3, 4)[:: -1 if a else 1]),
            values(*(4, 2)[:: -1 if b else 1]),
            values(*bias),
            transA=a,
            transB=b,
            alpha=0.5,
            beta=-2.0,
        )
        for (a, b), bias in zip(
            itertools.product((0, 1), repeat=2), [(), (2,), (3, 1), (3, 2)], strict=True
        )
    ),
    row("Gemm", values(3, 4), stored(values(4, 2))),
    *(
        row(name, values(2, 3, 4), axis=axis, opset=opset)
        for name in ("Softmax", "LogSoftmax")
        for axis, opset in ((-1, 18), (1, 18), (1, 11), (0, 11))
    ),
    *(
        row("Attention", *operands, opset=opset, **attrs)
        for opset in (23, 24)
        for operands, attrs in [
            (HEADS, {}),
            (HEADS, {"is_causal": 1, "scale": 0.3}),
            (SHARED_HEADS, {"softcap": 2.0}),
            (FLAT, {"q_num_heads": 2, "kv_num_heads": 2}),
            ([*HEADS, sized(values(3, 5))], {}),
            ([*HEADS, sized(ONE_ROW_HIDDEN)], {}),
            ([*HEADS, None, *PAST], {"outputs": 4, "is_causal": 1}),
        ]
    ),
    built("masked-softmax", masked_softmax, sized(values(3, 5))),
    row("Attention", *(x.array for x in HEADS), opset=23, scale=0.7),
]
