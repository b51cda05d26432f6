"""The oracle: finite differences of what onnxruntime computes. It shares no code with the rules."""

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

# Of the largest element of a gradient. float32 differences are good to about 1e-4.
TOLERANCE = 1e-3
# Tried in turn, since a large step may cross a kink and a small one drowns in rounding.
STEPS = (2.0**-7, 2.0**-10, 2.0**-4, 2.0**-13, 2.0**-1)


def runner(model):
    """A function from inputs to outputs, both by name, on a plain onnxruntime session."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = ort.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def cotangent_for(value):
    """Random, but 0 on NaNs, infinities and the -3.4e38 of masks, none of which can move."""
    weights = np.random.default_rng(7).uniform(-1, 1, value.shape)
    return np.where(np.abs(value) < 1e38, weights, 0).astype(value.dtype)


def mismatches(function, x, cotangent, claimed, *, at_kinks=False, most=None):
    """The flat positions where `claimed` is not d sum(function(x) * cotangent) / dx.

    `at_kinks` allows for points where there is no derivative. `most` limits the check to about
    that many elements: the largest claims and a random sample.
    """
    if claimed.shape != x.shape or claimed.dtype != x.dtype:
        return {"type": f"{claimed.dtype}{claimed.shape} for {x.dtype}{x.shape}"}
    claims, centre = claimed.ravel(), function(x)
    positions = np.arange(x.size)
    if most is not None and x.size > most:
        largest = np.argsort(np.nan_to_num(np.abs(claims), nan=np.inf))[-most // 4 :]
        positions = np.union1d(largest, np.random.default_rng(0).choice(x.size, most, False))
    slack = TOLERANCE * max(np.abs(claims[np.isfinite(claims)]).max(initial=0), 1e-2)

    @np.errstate(all="ignore")
    def slope(position, step):
        """NaN if the step leaves the function's domain, or changes its shape."""
        moved = x.copy()
        moved.flat[position] += step
        try:
            value = function(moved)
        except (Fail, InvalidArgument):
            return np.nan
        if value.shape != centre.shape:
            return np.nan
        change = np.where(cotangent == 0, 0, value.astype(np.float64) - centre)
        return (change * cotangent).sum() / (np.float64(moved.flat[position]) - x.flat[position])

    wrong = {}
    for position in positions:
        claim, seen = claims[position], []
        for step in STEPS:
            left, right = slope(position, -step), slope(position, step)
            seen.append(np.array([left, right]))
            if abs((left + right) / 2 - claim) <= slack:
                break
        else:
            if not (at_kinks and _is_subgradient(claim, *seen[:2], slack)):
                wrong[int(position)] = f"{claim:.6g}, but the slopes are {np.round(seen[0], 6)}"
    return wrong


def _is_subgradient(claim, coarse, fine, slack):
    """Whether `claim` is right where there is no derivative, given both slopes at two steps."""
    # Across a jump or next to a pole, a slope grows as the step shrinks.
    smooth = np.isfinite(fine) & (np.abs(fine) <= 2 * np.abs(coarse) + min(slack, 1))
    if not smooth.any():
        return bool(np.isfinite(claim) or np.isnan(fine).all())
    if not smooth.all():
        error = np.abs(fine - coarse)[smooth].item()
        return abs(claim - fine[smooth].item()) <= slack + error
    is_kink = np.ptp(fine) > np.ptp(coarse) / 2
    return is_kink and fine.min() - slack <= claim <= fine.max() + slack
