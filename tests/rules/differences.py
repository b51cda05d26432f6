"""The oracle: finite differences of what onnxruntime computes. It shares no code with the rules."""

import numpy as np
import onnxruntime as ort

# Of the largest element of a gradient. float32 differences are good to about 1e-4.
TOLERANCE = 1e-3
# Tried in turn, since a large step may cross a kink and a small one drowns in rounding.
STEPS = (2.0**-7, 2.0**-10, 2.0**-4, 2.0**-1)


def runner(model):
    """A function from inputs to outputs, both by name, on a plain onnxruntime session."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = ort.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def cotangent_for(value):
    return np.random.default_rng(7).uniform(-1, 1, value.shape).astype(value.dtype)


def mismatches(function, x, cotangent, claimed, *, at_kinks=False, most=None):
    """The flat positions where `claimed` is not d sum(function(x) * cotangent) / dx.

    With `at_kinks`, any value between the two one-sided slopes is right. `most` limits the check
    to that many elements: the largest claims and a random sample.
    """
    if claimed.shape != x.shape or claimed.dtype != x.dtype:
        return {"type": f"{claimed.dtype}{claimed.shape} for {x.dtype}{x.shape}"}
    claims, centre = claimed.ravel(), function(x)
    positions = np.arange(x.size)
    if most is not None and x.size > most:
        largest = np.argsort(np.nan_to_num(np.abs(claims), nan=np.inf))[-most // 4 :]
        positions = np.union1d(largest, np.random.default_rng(0).choice(x.size, most, False))
    slack = TOLERANCE * max(np.abs(claims[np.isfinite(claims)]).max(initial=0), 1e-2)

    def slope(position, step):
        moved = x.copy()
        moved.flat[position] += step * max(1, abs(x.flat[position]) / 8)
        value = function(moved)
        if value.shape != centre.shape:
            return np.nan
        with np.errstate(all="ignore"):
            unchanged = (value == centre) | (np.isnan(value) & np.isnan(centre))
            change = np.where(unchanged, 0, value.astype(np.float64) - centre)
            distance = float(moved.flat[position]) - float(x.flat[position])
            return (change * cotangent).sum() / distance

    wrong = {}
    for position in positions:
        claim, seen = claims[position], []
        for step in STEPS:
            left, right = slope(position, -step), slope(position, step)
            seen.append((left, right))
            if abs((left + right) / 2 - claim) <= slack:
                break
        else:
            if not (at_kinks and _within_kink(claim, *seen[:2], slack)):
                wrong[int(position)] = f"{claim:.6g}, but the slopes are {np.round(seen[0], 6)}"
    return wrong


def _within_kink(claim, coarse, fine, slack):
    """Whether `claim` is a one-sided slope, or between two whose gap a finer step leaves open."""
    if np.isnan([*coarse, *fine]).all():
        return True  # the function has no value on either side
    if np.isnan(fine).any():
        return np.isfinite(claim) and _near_one_side(claim, coarse, fine, slack)
    is_kink = abs(fine[0] - fine[1]) > abs(coarse[0] - coarse[1]) / 2
    return is_kink and min(fine) - slack <= claim <= max(fine) + slack


def _near_one_side(claim, coarse, fine, slack):
    """At the edge of a domain. The change between the two steps bounds the finer one's error."""
    first, second = np.nanmax(coarse), np.nanmax(fine)
    diverges = abs(second) > 2 * abs(first)
    return diverges or abs(claim - second) <= slack + abs(first - second)
