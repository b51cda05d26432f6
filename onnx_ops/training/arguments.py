"""Check the numbers that configure training."""

import math
from numbers import Integral, Real

from onnx_ops.errors import InputError


def require_number(
    name: str, value: object, *, below: float = math.inf, positive: bool = False
) -> None:
    """A finite number from 0 up to, but not including, `below`."""
    if not isinstance(value, Real) or not 0 <= float(value) < below or (positive and value == 0):
        bounds = "above 0" if positive else "at least 0"
        bounds += "" if below == math.inf else f" and below {below:g}"
        raise InputError(f"`{name}` must be a finite number, {bounds}, not {value!r}")


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"`{name}` must be a whole number, at least {least}, not {value!r}")
