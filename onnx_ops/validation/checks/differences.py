"""How far two results are apart, and how far rounding may take them."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Precision:
    """Errors are relative to a tensor's largest magnitude.

    Outputs within `close` agree. One node, on equal inputs, may be off by `one_node`.
    """

    epsilon: float
    close: float
    one_node: float


FLOAT64 = Precision(2**-52, 1e-9, 1e-6)
FLOAT32 = Precision(2**-23, 1e-4, 1e-3)
# TF32, in which CUDA multiplies float32 matrices, keeps as many bits as float16.
FLOAT16 = Precision(2**-10, 5e-3, 3e-2)


# Masks use -inf and the lowest finite number alike.
_AS_GOOD_AS_INFINITE = 1e30


def arrays_in(value: Any) -> list[Any]:
    """The arrays of a tensor, a sequence, a map or an absent optional."""
    if isinstance(value, dict):
        return [np.asarray(list(value.values()))]
    if isinstance(value, list):
        return [array for item in value for array in arrays_in(item)]
    return [] if value is None else [np.asarray(value)]


def floats_in(value: Any) -> list[Any]:
    return [array for array in arrays_in(value) if array.dtype.kind == "f"]


def precision_of(value: Any, at_best: Precision = FLOAT64) -> Precision:
    by_size = {2: FLOAT16, 4: FLOAT32}
    found = [by_size.get(array.dtype.itemsize, FLOAT64) for array in floats_in(value)]
    return max([at_best, *found], key=lambda precision: precision.epsilon)


def _limit(array: Any) -> Any:
    return min(_AS_GOOD_AS_INFINITE, float(np.finfo(array.dtype).max))


def magnitude(value: Any) -> float:
    """The largest absolute value among the floats, apart from NaN and those of masks."""
    sizes = (np.abs(array) for array in floats_in(value))
    return max((float(x.max(initial=0, where=x < _limit(x))) for x in sizes), default=0.0)


def distance(first: Any, second: Any) -> float:
    """The largest difference. It is infinite if the shapes, or the NaNs and infinities, differ."""
    left, right = arrays_in(first), arrays_in(second)
    if [a.shape for a in left] != [b.shape for b in right]:
        return np.inf
    return max(map(_distance, left, right), default=0.0)


def _distance(a: Any, b: Any) -> float:
    if a.dtype.kind in "OUS" or b.dtype.kind in "OUS":
        return 0.0 if np.array_equal(a.astype(str), b.astype(str)) else np.inf
    with np.errstate(all="ignore"):
        gaps = np.abs(np.subtract(a, b, dtype=np.float64, casting="unsafe"))
        if (worst := gaps.max(initial=0)) < 1e20 or a.dtype.kind != "f":
            return float(worst)
        limit = np.float64(_limit(a))
        same = (a.clip(-limit, limit) == b.clip(-limit, limit)) | (np.isnan(a) & np.isnan(b))
        return float(np.nan_to_num(np.where(same, 0, gaps), nan=np.inf, posinf=np.inf).max())


def relative_distance(actual: Any, expected: Any) -> float:
    gap = distance(actual, expected)
    return gap and gap / (magnitude(expected) or magnitude(actual) or 1)


def describe_difference(actual: Any, expected: Any) -> str:
    shapes = [[list(array.shape) for array in arrays_in(value)] for value in (actual, expected)]
    if shapes[0] != shapes[1]:
        return f"the shape {str(shapes[0])[1:-1]} instead of {str(shapes[1])[1:-1]}"
    if np.isinf(gap := distance(actual, expected)):
        return "NaN, infinity or text in other places"
    return f"values up to {gap:.3g} apart, where the largest is {magnitude([actual, expected]):.3g}"
