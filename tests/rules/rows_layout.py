"""Operators that move elements about."""

import numpy as np
from onnx import TensorProto

from onnx_ops.graph import op
from tests.rules.rows import built, fixed, ints, row, sized, values

X, MATRIX, EMPTY = values(2, 3, 4), values(4, 5), values(2, 0, 3)
LAST = 2**63 - 1

SHAPES = [
    row("Reshape", X, [0, -1]),
    row("Reshape", X, ints(4, 6)),
    row("Reshape", EMPTY, [0, 6], allowzero=1),
    row("Flatten", X, axis=-1),
    row("Squeeze", values(1, 3, 1)),
    row("Squeeze", values(1, 3, 1), ints(-1)),
    row("Unsqueeze", X, [0, -1]),
    row("Transpose", X),
    row("Transpose", X, perm=[1, 2, 0]),
    row("Expand", values(3, 1), [2, 1, 4]),
    row("Expand", values(2, 1, 3), ints(4, 1)),
    row("Tile", values(2, 3), [2, 3]),
    row("Tile", values(2, 3), np.array([1, 2])),
    row("Tile", values(2, 3), [0, 2]),
    row("Concat", X, values(2, 1, 4), values(2, 0, 4), axis=-2),
    row("Split", MATRIX, outputs=2, axis=1, num_outputs=2),
    row("Split", MATRIX, ints(1, 0, 3), outputs=3),
    built("Cast", lambda x: (op.Cast(x, to=TensorProto.DOUBLE) ** 2).astype(x.dtype), X),
    built("Optional", lambda x: op.OptionalGetElement(op.Optional(x)) * x, X),
    row("OptionalGetElement", X),
    row("CastLike", X, values(2)),
    row("DepthToSpace", values(1, 8, 2, 3), blocksize=2),
    row("DepthToSpace", values(1, 8, 2, 3), blocksize=2, mode="CRD"),
    row("SpaceToDepth", values(1, 2, 4, 6), blocksize=2),
    row("SpaceToDepth", values(1, 2, 4, 6), opset=28, blocksize=2, mode="CRD"),
    row("ReverseSequence", X, np.array([2, 1, 0])),
    row("ReverseSequence", X, np.array([3, 2]), batch_axis=0, time_axis=1),
    row("Trilu", X),
    row("Trilu", X, np.int64(-1), upper=0),
    row("CenterCropPad", MATRIX, [7, 2]),
    row("CenterCropPad", X, ints(1, 6), axes=[-1, 1]),
]

SLICES = [
    row("Slice", X, [1], [2]),
    row("Slice", X, [-3, 1], [-1, LAST], [-1, 1]),
    row("Slice", X, [-100], [100], [2], [3]),
    row("Slice", X, [9], [12], [1]),
    row("Slice", X, [2], [1], [1]),
    row("Slice", X, [-1, 3, 1], [-LAST, 0, 3], [0, 2, 1], [-1, -2, 1]),
    row("Slice", X, [1], [2], [2], [-1]),
    row("Slice", X, ints(-2, 1), ints(9, 3), [1, 2]),
    row("Slice", X, ints(3), ints(0), [2], ints(-2)),
    row("Slice", X, ints(0, 1), ints(2, 4), ints(1, -1), ints(1, 2)),
    row("Slice", X, np.array([1, 1], np.int32), np.array([2, 3], np.int32)),
    row("Slice", EMPTY, [1], [3], [2]),
]

PADS = [
    row("Pad", MATRIX, [1, 0, 2, 3]),
    row("Pad", MATRIX, [-1, 2, 1, -2], np.float32(0.3)),
    row("Pad", X, ints(1, 2), values(1), ints(-1)),
    row("Pad", EMPTY, [0, 1, 0, 0, 1, 1], np.float32(0.3)),
    row("Pad", MATRIX, [5, 0, 0, 7], opset=19, mode="wrap"),
    *(
        row("Pad", MATRIX, *rest, opset=19, mode=mode)
        for mode in ("reflect", "edge", "wrap")
        for rest in [([2, 0, 1, 3],), ([1, 2], None, [-1]), (ints(2, 1, 0, 2),), ([-1, 2, 1, -1],)]
    ),
]

GATHERS = [
    row("Gather", MATRIX, np.array([[3, 0, 3], [-1, 1, 0]])),
    row("Gather", X, np.array([2, 2, -4], np.int32), axis=-1),
    row("Gather", X, 1, axis=1),
    row("Gather", X, -1),
    row("Gather", X, np.int64(-2), axis=2),
    row("Gather", X, np.zeros((0, 2), np.int64), axis=1),
    row("GatherElements", MATRIX, np.array([[0, -1, 0], [2, 2, 1]]), axis=1),
    row("GatherElements", MATRIX, np.array([[3, 0]] * 6)),
    row("GatherND", X, sized([[1, 2], [0, -1], [1, 2]])),
    row("GatherND", X, sized([[[2], [2]], [[0], [1]]]), batch_dims=1),
    row("Compress", X, np.array([True, False, True]), axis=-1),
    row("Compress", MATRIX, np.array([False, True, True, False, True, True])),
    row("TopK", X, [2], outputs=2),
    row("TopK", X, ints(2), outputs=2, axis=1, largest=0),
    row("Unique", MATRIX),
    row("Unique", MATRIX, outputs=4, axis=-1, sorted=0),
    row("OneHot", np.array([[0, 2], [-1, 7]]), 3, values(2), axis=1),
    row("Range", np.float32(0.3), np.float32(2.9), np.float32(0.7)),
    row("Range", fixed(np.float32(3)), np.float32(0.9), np.float32(-0.8)),
]

ROWS = SHAPES + SLICES + PADS + GATHERS
