"""Operators that write by index. Most of the indices repeat."""

import numpy as np

from tests.rules.rows import fixed, ints, row, sized, values

DATA, CACHE = values(3, 4), values(2, 5, 3)
ALONG, ROWS_TWICE = np.array([[1, -3, 2], [0, 0, 0]]), sized([[2], [0], [-1]])
ZEROS = np.array([[0, 2, 3], [0, 0, 1.5]], np.float32)
PEAKS = np.array([[[[1, 1], [9, 14]]]])

ROWS = [
    *(
        entry
        for reduction in ("none", "add", "mul", "max", "min")
        for entry in (
            row("ScatterElements", DATA, ALONG, values(2, 3), axis=1, reduction=reduction),
            row("ScatterND", DATA, ROWS_TWICE, values(3, 4, seed=1), reduction=reduction),
        )
    ),
    row("ScatterElements", DATA, ALONG, ZEROS, axis=-1, reduction="mul"),
    row("ScatterND", DATA, sized([[[0, 1], [2, 3]]]), values(1, 2)),
    row("TensorScatter", CACHE, values(2, 2, 3), opset=24),
    row("TensorScatter", CACHE, values(2, 2, 3), np.array([3, 1]), opset=24),
    row(
        "TensorScatter",
        CACHE,
        values(2, 5, 2),
        np.array([2, 7]),
        opset=24,
        axis=-1,
        mode="circular",
    ),
    row("MaxUnpool", values(1, 1, 2, 2), PEAKS, kernel_shape=[2, 2], strides=[2, 2]),
    row(
        "MaxUnpool",
        values(1, 1, 2, 2),
        PEAKS,
        ints(1, 1, 5, 5),
        kernel_shape=[2, 2],
        strides=[2, 2],
    ),
    row("Col2Im", values(2, 8, 6), [3, 4], [2, 2]),
    row(
        "Col2Im",
        values(1, 6, 6),
        ints(5, 4),
        ints(2, 3),
        strides=[2, 1],
        dilations=[2, 1],
        pads=[1, 0, 1, 0],
    ),
    row("Col2Im", values(1, 4, 8), ints(3, 2, 3), fixed([2, 1, 2])),
]
