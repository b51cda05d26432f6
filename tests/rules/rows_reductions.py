"""Reductions and running totals."""

import numpy as np

from tests.rules.rows import ints, row, values

X = values(2, 3, 4, low=0.3, high=1.8)
WITH_ZEROS = np.array([[2, 3, -1, 0.5], [2, 0, 3, 1.5], [0, 2, 0, -1], [0, 0, 0, 2]], np.float32)
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()


def reduction_rows(name):
    x = X if name == "ReduceLogSum" else X * np.sign(values(2, 3, 4))
    return [
        row(name, x, keepdims=0),
        row(name, x, [-1, 0], keepdims=0),
        row(name, x, ints(1)),
        row(name, x, ints(), noop_with_empty_axes=1, keepdims=0),
    ]


ROWS = [
    *(entry for name in REDUCTIONS for entry in reduction_rows(f"Reduce{name}")),
    row("ReduceMean", X, ints(2, -3), keepdims=0),
    row("ReduceMean", X, ints()),
    row("ReduceSum", X, ints(0, 2).array, keepdims=0),
    *(row(f"Reduce{name}", values(2, 0, 3), [1], keepdims=0) for name in ("Sum", "L2")),
    row("ReduceProd", WITH_ZEROS, [1], keepdims=0),
    row("ReduceProd", values(2, 0), [1]),
    *(
        row(name, WITH_ZEROS, np.int32(-1), opset=26, exclusive=exclusive, reverse=reverse)
        for name in ("CumSum", "CumProd")
        for exclusive in (0, 1)
        for reverse in (0, 1)
    ),
    row("CumSum", X, 0),
]
