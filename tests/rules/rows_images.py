"""Resampling of images."""

import numpy as np

from tests.rules.rows import fixed, ints, row, sized, values

IMAGE, LARGE = values(1, 2, 4, 5), values(1, 1, 11, 18)
TRANSFORMS = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric".split()
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 3.0}
ROI = np.array([0.13, 0.91, 1.22, 0.17], np.float32)

RESIZES = [
    row("Resize", IMAGE, None, [1.0, 1.0, 2.0, 3.0]),
    row("Resize", IMAGE, None, [1.0, 1.0, 2.0, 2.0], nearest_mode="ceil"),
    row("Resize", IMAGE, None, [2.0, 1.0, 1.7, 0.5]),
    row("Resize", LARGE, None, None, ints(1, 1, 5, 23)),
    row("Resize", values(2, 3, 19), None, [1.0, 1.0, 2.5], mode="linear"),
    row("Resize", values(1, 4, 5, 2), None, [1.0, 2.0, 2.0, 1.0], mode="linear"),
    row("Resize", values(1, 1, 3, 2, 4), None, None, [1, 1, 5, 4, 3], mode="linear"),
    row("Resize", IMAGE, None, [1.0, 1.0, 1.1, 1.1], mode="linear"),
    *(
        row(
            "Resize",
            LARGE,
            None,
            [1.0, 1.0, 1.7, 0.6],
            opset=19,
            mode="linear",
            coordinate_transformation_mode=name,
        )
        for name in TRANSFORMS
    ),
    *(
        row("Resize", IMAGE, None, sized(np.float32([1.63, 0.71])), axes=[3, 2], mode=mode, **attrs)
        for mode in ("linear", "cubic")
        for attrs in ({}, {"antialias": 1}, {"exclude_outside": 1, "antialias": 1})
    ),
    row(
        "Resize",
        IMAGE,
        None,
        None,
        [1, 2, 7, 3],
        mode="cubic",
        cubic_coeff_a=-0.5,
        exclude_outside=1,
    ),
    *(
        row(
            "Resize",
            IMAGE,
            None,
            None,
            ints(7, 7),
            axes=[2, 3],
            mode=mode,
            keep_aspect_ratio_policy=policy,
        )
        for mode, policy in (("linear", "not_larger"), ("nearest", "not_smaller"))
    ),
    *(
        row("Resize", IMAGE, sized(ROI), None, [3, 6], axes=[2, 3], mode=mode, **CROP)
        for mode in ("linear", "cubic")
    ),
    row("Resize", IMAGE, fixed(ROI), None, [3, 6], axes=[2, 3], **CROP),
]

GRID = values(2, 2, 3, 2, low=-1.9, high=1.9)
SAMPLERS = [
    *(
        row(
            "GridSample",
            values(2, 2, 3, 4),
            GRID,
            opset=20,
            mode=mode,
            padding_mode=padding,
            align_corners=aligned,
        )
        for mode, aligned in (("linear", 0), ("cubic", 1), ("nearest", 0))
        for padding in ("zeros", "border", "reflection")
    ),
    row("GridSample", values(2, 2, 3, 4), GRID, mode="bicubic"),
    row("GridSample", values(1, 2, 2, 3, 2), values(1, 2, 1, 2, 3, low=-1.2, high=1.2), opset=20),
    row("AffineGrid", values(2, 2, 3), [2, 1, 3, 4], opset=20),
    row("AffineGrid", values(1, 3, 4), ints(1, 1, 2, 3, 2), opset=20, align_corners=1),
    row("DeformConv", IMAGE, values(3, 2, 2, 3), values(1, 12, 3, 3), opset=19),
    row(
        "DeformConv",
        values(2, 4, 4, 3),
        values(2, 2, 2, 2),
        values(2, 16, 2, 3),
        values(2),
        values(2, 8, 2, 3),
        opset=22,
        group=2,
        offset_group=2,
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 0, 0, 2],
    ),
]

FEATURES, IMAGES = values(2, 2, 5, 6), np.array([1, 0, 1])
BOXES = np.array([[0.77, 1.3, 9.33, 7.7], [-4.3, 2.1, 3.3, 14.9], [5.1, 4.3, 5.9, 4.9]], np.float32)
BINS = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
REGIONS = [
    *(
        row(
            "RoiAlign",
            FEATURES,
            BOXES,
            IMAGES,
            mode=mode,
            sampling_ratio=ratio,
            coordinate_transformation_mode=transform,
            **BINS,
        )
        for mode in ("avg", "max")
        for ratio, transform in ((0, "half_pixel"), (2, "output_half_pixel"))
    ),
    row(
        "MaxRoiPool",
        FEATURES,
        fixed(np.float32(np.c_[IMAGES, BOXES])),
        pooled_shape=[2, 3],
        spatial_scale=0.5,
    ),
    row("MaxRoiPool", FEATURES, fixed(np.float32([[0, 0.5, 2.5, 4.5, 9]])), pooled_shape=[3, 2]),
]

# These graphs are large, and made of operators that have rows of their own, so a sample will do.
ROWS = [entry.but(twice=index % 5 == 0) for index, entry in enumerate(RESIZES + SAMPLERS + REGIONS)]
