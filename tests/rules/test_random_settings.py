"""Linear operators with many settings, drawn at random. For them, <A x, g> = <x, A' g> exactly."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from tests.rules.checks import gradients_of
from tests.rules.differences import runner
from tests.rules.rows import fixed, row, sized

TRANSFORMS = """half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric
    tf_crop_and_resize""".split()
DRAWS = 12


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def resize(rng):
    x = normal(rng, 1, 2, *rng.integers(1, 20, 2))
    mode, transform = pick(rng, "nearest", "linear", "cubic"), pick(rng, *TRANSFORMS)
    attrs = {"mode": mode, "coordinate_transformation_mode": transform, "axes": [2, 3]}
    if mode == "nearest":
        attrs["nearest_mode"] = pick(
            rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
    else:
        attrs["antialias"] = pick(rng, 0, 1)
        attrs["exclude_outside"] = pick(rng, 0, 1) if mode == "cubic" or attrs["antialias"] else 0
    roi = fixed(np.float32(rng.uniform(-0.2, 0.5, 4) + np.array([0, 0, 0.7, 0.7])))
    if rng.random() < 0.5:
        scales = [pick(rng, 0.3, 0.5, 0.7, 1.0, 1.05, 2.0, 3.0, rng.uniform(0.2, 4)) for _ in "hw"]
        target = [scales]
    else:
        attrs["keep_aspect_ratio_policy"] = pick(
            rng, "stretch", "stretch", "not_larger", "not_smaller"
        )
        target = [None, pick(rng, sized, fixed)(rng.integers(1, 30, 2))]
    return row("Resize", x, roi if "crop" in transform else None, *target, opset=19, **attrs)


def grid_sample(rng):
    rank = pick(rng, 2, 2, 3)
    grid = np.round(normal(rng, 2, *[3] * rank, rank) * 8) / pick(rng, 4, 5.3)
    return row(
        "GridSample",
        normal(rng, 2, 2, *rng.integers(1, 6, rank)),
        fixed(grid),
        opset=22,
        mode=pick(rng, "nearest", "linear", "cubic" if rank == 2 else "linear"),
        padding_mode=pick(rng, "zeros", "border", "reflection"),
        align_corners=pick(rng, 0, 1),
    )


def roi_align(rng):
    return row(
        "RoiAlign",
        normal(rng, 2, 2, *rng.integers(1, 9, 2)),
        fixed(normal(rng, 3, 4) * 4 + np.float32([1, 1, 6, 6])),
        rng.integers(0, 2, 3),
        output_height=pick(rng, 1, 2, 3),
        output_width=pick(rng, 1, 2),
        sampling_ratio=pick(rng, 0, 1, 3),
        coordinate_transformation_mode=pick(rng, "half_pixel", "output_half_pixel"),
    )


def pad(rng):
    pads, mode = rng.integers(-2, 5, 4), pick(rng, "constant", "reflect", "edge", "wrap")
    x = normal(rng, *rng.integers(1, 7, 2))
    return row("Pad", x, pick(rng, sized, fixed)(pads), opset=19, mode=mode)


def slice_(rng):
    def bounds():
        items = [pick(rng, *range(-7, 8), 2**63 - 1, -(2**63)) for _ in "ab"]
        return pick(rng, sized, fixed)(items)

    steps = pick(rng, sized, fixed)([pick(rng, 1, 1, 2, -1, -3) for _ in "ab"])
    return row("Slice", normal(rng, *rng.integers(1, 7, 3)), bounds(), bounds(), [-1, 0], steps)


def window(rng, taps):
    """Strides may leave gaps, and a window may be longer than the input."""
    attrs = {"kernel_shape": [taps], "strides": [pick(rng, 1, 2, 3, 6, 8)]}
    if (mode := pick(rng, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")) == "NOTSET":
        return attrs | {"pads": rng.integers(0, taps, 2).tolist()}
    return attrs | {"auto_pad": mode}


def conv(rng):
    taps = pick(rng, 1, 2, 3)
    x, weight = normal(rng, 1, 2, rng.integers(3, 18)), fixed(normal(rng, 2, 2, taps))
    return row("Conv", x, weight, **window(rng, taps))


def average_pool(rng):
    return row(
        "AveragePool",
        normal(rng, 1, 2, rng.integers(4, 18)),
        opset=19,
        dilations=[pick(rng, 1, 1, 2)],
        ceil_mode=pick(rng, 0, 1),
        count_include_pad=pick(rng, 0, 1),
        **window(rng, pick(rng, 1, 2)),
    )


def is_adjoint(entry, rng):
    """`None` if onnxruntime rejects the setting."""
    feeds = entry.feeds()
    try:
        run = runner(entry.model(dynamic=True))
        y = run(feeds)["y0"]
    except (Fail, InvalidArgument, RuntimeException):
        return None
    g = normal(rng, *y.shape)
    back = gradients_of(entry, cotangent=g, dynamic=bool(rng.integers(2)))["x0"]
    probe = normal(rng, *back.shape)
    forward = run(feeds | {"x0": probe})["y0"]
    return abs(np.vdot(forward, g) - np.vdot(probe, back)) <= 1e-4 * (1 + np.linalg.norm(g))


@pytest.mark.parametrize("draw", [resize, grid_sample, roi_align, pad, slice_, conv, average_pool])
def test_the_gradient_is_the_adjoint(draw):
    verdicts = {}
    for seed in range(DRAWS):
        rng = np.random.default_rng(seed)
        entry = draw(rng)
        verdicts[seed, entry.name] = is_adjoint(entry, rng)
    assert sum(found is not None for found in verdicts.values()) >= DRAWS / 2
    assert not [case for case, found in verdicts.items() if found is not None and not found]
