"""Forms from opsets 7 to 17, which the importer restates. Their outputs are compared too."""

import numpy as np

from tests.rules.rows import fixed, ints, row, sized, values

X, IMAGE = values(2, 3, 4), values(1, 2, 4, 5)
POSITIVE = values(2, 3, 4, low=0.4, high=1.6)
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
STATISTICS = values(3), values(3, seed=1), values(3, seed=2), values(3, low=0.5)
PER_ELEMENT = values(3, 4), values(3, 4, seed=1), values(3, 4, seed=2), values(3, 4, low=0.5)

ROWS = [
    row("Clip", X, opset=7, min=-1.0, max=0.5),
    row("Clip", X, opset=10, max=0.5),
    row("Dropout", X, opset=7, ratio=0.3),
    row("Dropout", X, opset=10, outputs=2),
    row("Pad", X, opset=7, pads=[0, 1, -1, 1, 0, 2], value=1.5),
    row("Pad", X, opset=10, pads=[0, 1, 2, 0, 2, 1], mode="reflect"),
    *(row(f"Reduce{name}", POSITIVE, opset=11, axes=[-1, 0], keepdims=0) for name in REDUCTIONS),
    row("ReduceMean", X, opset=17),
    row("Slice", X, opset=9, starts=[1, -3], ends=[9, -1]),
    row("Slice", X, opset=7, starts=[1], ends=[3], axes=[2]),
    row("Split", X, opset=7, outputs=2, axis=2, split=[1, 3]),
    row("Split", X, opset=13, outputs=3, axis=1),
    row("Squeeze", IMAGE, opset=11, axes=[-4]),
    row("Unsqueeze", X, opset=7, axes=[3, 0]),
    row("TopK", X, opset=9, outputs=2, k=2),
    row("TopK", X, ints(1), opset=10, outputs=2, axis=1),
    row("Softmax", X, opset=7),
    row("Softmax", X, opset=12, axis=0),
    row("LogSoftmax", X, opset=11, axis=-2),
    row("Hardmax", X, opset=11),
    row("Scatter", values(3, 4), np.array([[1, 0], [3, 2]]), values(2, 2), opset=9, axis=1),
    row("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 2.0, 1.5]),
    row("Upsample", IMAGE, [1.0, 1.0, 1.6, 2.0], opset=9, mode="linear"),
    row("Resize", IMAGE, [1.0, 1.0, 0.6, 0.7], opset=10),
    row("Resize", IMAGE, [1.0, 1.0, 2.3, 1.7], opset=10),
    row("Resize", IMAGE, [1.0, 1.0, 0.6, 1.7], opset=10, mode="linear"),
    row(
        "Resize",
        IMAGE,
        fixed(np.float32([])),
        fixed(np.float32([])),
        [1, 2, 7, 3],
        opset=11,
        mode="cubic",
    ),
    row(
        "Resize",
        IMAGE,
        fixed(np.float32([])),
        [1.0, 1.0, 1.5, 0.6],
        opset=11,
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    ),
    row(
        "RoiAlign",
        IMAGE,
        np.float32([[0.3, 0.6, 3.7, 2.9]]),
        np.array([0]),
        opset=10,
        output_height=2,
    ),
    row("GridSample", IMAGE, values(1, 2, 2, 2), opset=16, mode="bilinear", padding_mode="border"),
    row("DFT", sized(values(2, 3, 4, 1)), opset=17, axis=-2, onesided=1),
    row("BatchNormalization", X, *STATISTICS, opset=9, epsilon=0.1),
    row("BatchNormalization", X, *PER_ELEMENT, opset=7, spatial=0),
    row("MeanVarianceNormalization", IMAGE, opset=9),
    row("Max", X, values(2, 3, 4, seed=1), opset=7),
    row("PRelu", X, values(4), opset=7),
    row("Gemm", values(2, 3), values(3, 4), values(4), opset=7, alpha=0.5),
]
