"""Convolutions and pools, with a row for each form that their gradients take."""

from tests.rules.rows import row, sized, stored, values

GEOMETRIES = [
    {},
    {"pads": [1, 0, 2, 1]},
    {"strides": [2, 1], "pads": [1, 1, 1, 1]},
    {"strides": [2, 3], "dilations": [2, 1], "pads": [0, 3, 1, 0]},
    {"dilations": [1, 2], "pads": [3, 0, 0, 4]},
    {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
    {"auto_pad": "SAME_LOWER", "strides": [1, 3]},
    {"auto_pad": "VALID", "strides": [3, 2]},
]
# Channels, filters, groups and kernel.
KERNELS = [
    (2, 3, 1, (3, 2)),
    (8, 2, 1, (2, 3)),
    (3, 2, 1, (1, 1)),
    (3, 3, 3, (3, 2)),
    (4, 6, 2, (2, 2)),
]


def conv(op_type, spatial, channels, filters, groups, kernel, **attrs):
    outer, inner = (filters, channels) if op_type == "Conv" else (channels, filters)
    weight = values(outer, inner // groups, *kernel, low=-1, high=1)
    x = values(2, channels, *spatial)
    return row(op_type, x, stored(weight), stored(values(filters)), group=groups, **attrs)


POOLS = [
    {"kernel_shape": [2, 2], "strides": [2, 2]},
    {"kernel_shape": [3, 2], "strides": [1, 1]},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 2]},
    {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 0, 1]},
    {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1},
    {"kernel_shape": [3, 3], "strides": [3, 3], "ceil_mode": 1, "pads": [1, 1, 1, 1]},
    {"kernel_shape": [2, 2], "strides": [3, 1], "dilations": [2, 2]},
    {"kernel_shape": [3, 2], "strides": [2, 3], "auto_pad": "SAME_UPPER"},
    {"kernel_shape": [2, 3], "strides": [1, 2], "auto_pad": "SAME_LOWER"},
]
IMAGE = values(2, 2, 6, 7)

ROWS = [
    # With SAME, onnxruntime moves windows that leave gaps towards the middle.
    *(
        row(
            "Conv",
            values(1, channels, 8, 12),
            values(channels, channels // group, 1, 2),
            group=group,
            strides=[4, 6],
            auto_pad=mode,
        )
        for channels, group, mode in [
            (2, 1, "SAME_UPPER"),
            (2, 2, "SAME_LOWER"),
            (8, 1, "SAME_UPPER"),
        ]
    ),
    row("LpPool", values(1, 1, 12), kernel_shape=[2], strides=[6], auto_pad="SAME_LOWER"),
    row(
        "AveragePool",
        values(1, 1, 16),
        opset=19,
        kernel_shape=[2],
        strides=[8],
        dilations=[3],
        ceil_mode=1,
        auto_pad="SAME_UPPER",
    ),
    row("AveragePool", values(1, 1, 1, 4), kernel_shape=[2, 2], strides=[2, 2]),
    *(conv("Conv", (6, 7), *kernel, **attrs) for kernel in KERNELS for attrs in GEOMETRIES),
    *(
        conv("ConvTranspose", (4, 5), *kernel, **attrs)
        for kernel in (KERNELS[0], KERNELS[4])
        for attrs in GEOMETRIES
    ),
    *(
        conv(op_type, spatial, channels, channels, groups, kernel, strides=strides)
        for op_type in ("Conv", "ConvTranspose")
        for spatial, kernel, strides in [
            ((7,), (3,), [2]),
            ((7,), (4,), [1]),
            ((3, 4, 5), (2, 1, 3), [1, 2, 2]),
        ]
        for channels, groups in [(2, 1), (8, 1), (2, 2)]
    ),
    *(
        conv("ConvTranspose", (3, 4), 2, 3, 1, (3, 3), strides=[2, 3], **attrs)
        for attrs in [
            {"output_padding": [1, 2]},
            {"output_padding": [1, 1], "pads": [1, 0, 2, 1]},
            {"output_shape": [6, 9]},
            {"output_shape": [8, 13]},
            {"output_shape": [6, 11], "auto_pad": "SAME_UPPER"},
        ]
    ),
    row("Conv", values(2, 2, 5, 5), values(3, 2, 3, 2), strides=[2, 1]),
    row("Conv", values(2, 2, 5, 5), values(3, 2, 3, 2), pads=[1, 1, 0, 0]),
    row("Conv", values(2, 3, 1, 1), sized(values(2, 3, 1, 1))),
    row("ConvTranspose", values(2, 2, 3, 3), values(2, 3, 3, 2), strides=[2, 1]),
    *(
        row(name, IMAGE, opset=19, **attrs)
        for name in ("MaxPool", "AveragePool", "LpPool")
        for attrs in POOLS
    ),
    *(
        row("AveragePool", IMAGE, opset=opset, count_include_pad=1, **attrs)
        for opset in (11, 22)
        for attrs in POOLS[2:6]
    ),
    row("MaxPool", IMAGE, outputs=2, storage_order=1, **POOLS[2]),
    row("MaxPool", IMAGE, outputs=2, **POOLS[1]),
    row("AveragePool", IMAGE, opset=19, pads=[1, 0, 1, 1], **POOLS[6]),
    row("LpPool", IMAGE, p=3, **POOLS[1]),
    *(
        row(name, values(1, 2, *spatial), kernel_shape=[2] * len(spatial))
        for name in ("MaxPool", "AveragePool")
        for spatial in ((5,), (3, 4, 3))
    ),
    *(row(f"Global{name}Pool", values(2, 3, 2, 4)) for name in ("Average", "Max", "Lp")),
]
