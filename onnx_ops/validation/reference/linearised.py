"""Let a function that rounds to float32 follow the tiny moves of a gradient check in float64."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_ops.validation.reference.kernels import is_wide, widen

Function = Callable[..., tuple[Any, ...]]

# Both are shares of an input's typical size. A shorter move would drown in float32's rounding.
_SHORTEST_MOVE = 2e-4
_STEP = 2e-3


class Linearised:
    """`function`, continued along its tangent next to each point at which it was called.

    The tangent comes from differences over a step that float32 resolves. `on_use` hears of each.
    """

    def __init__(self, function: Function, on_use: Callable[[], None]) -> None:
        self._function, self._on_use = function, on_use
        self._points: list[tuple[Sequence[Any], tuple[Any, ...]]] = []

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        for point, outputs in self._points:
            reach = max(map(_reach, point, inputs), default=0)
            if reach < _SHORTEST_MOVE:
                return self._continued(point, outputs, inputs, reach) if reach else outputs
        self._points.append((inputs, outputs := self._evaluate(inputs)))
        return outputs

    def _evaluate(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(widen, self._function(*inputs)))

    def _continued(
        self, point: Sequence[Any], outputs: tuple[Any, ...], inputs: Sequence[Any], reach: float
    ) -> tuple[Any, ...]:
        self._on_use()
        moves = [_move(a, b) for a, b in zip(point, inputs, strict=True)]

        def at(steps: int) -> tuple[Any, ...]:
            factor, pairs = steps * _STEP / reach, zip(point, moves, strict=True)
            return self._evaluate(
                [x if d is None else np.asarray(x + factor * d) for x, d in pairs]
            )

        rows = zip(at(-2), at(-1), outputs, at(1), at(2), strict=True)
        return tuple(
            np.asarray(row[2] + _slope(*row) * (reach / _STEP))
            if _is_wide_array(row[2])
            else row[2]
            for row in rows
        )


def rounds_to_float32(function: Function, inputs: Sequence[Any]) -> bool:
    """Whether results are float32 numbers even for inputs that are not."""
    nudged = (np.asarray(x * (1 + 2**-30)) if _is_wide_array(x) else x for x in inputs)
    floats = [y for y in map(widen, function(*nudged)) if _is_wide_array(y)]
    return all(np.array_equal(y, y.astype(np.float32), equal_nan=True) for y in floats)


def _is_wide_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_wide(value)


def _move(start: Any, end: Any) -> Any:
    return np.where(start == end, 0, end - start) if _is_wide_array(start) else None


def _reach(start: Any, end: Any) -> float:
    """The largest change, as a share of the typical size. Only floats can be near each other."""
    if not isinstance(start, np.ndarray) or not isinstance(end, np.ndarray):
        return 0 if start is end else np.inf
    if not _is_wide_array(start) or start.shape != end.shape or not start.size:
        return 0 if np.array_equal(start, end) else np.inf
    sizes = np.abs(np.nan_to_num(start, posinf=0, neginf=0))
    change = np.nan_to_num(np.abs(_move(start, end)).max(), nan=np.inf)
    return float(change / (np.median(sizes) or sizes.mean() or 1))


def _slope(far_left: Any, left: Any, centre: Any, right: Any, far_right: Any) -> Any:
    """The change over one step. Where a kink lies to one side, only the other side is used."""
    bends = np.abs(far_left - 2 * left + centre), np.abs(centre - 2 * right + far_right)
    noise = 2**-20 * np.abs(centre)
    slope = (8 * (right - left) - (far_right - far_left)) / 12
    slope = np.where(
        bends[0] > 4 * bends[1] + noise, 2 * right - 1.5 * centre - far_right / 2, slope
    )
    slope = np.where(bends[1] > 4 * bends[0] + noise, far_left / 2 + 1.5 * centre - 2 * left, slope)
    return np.where(np.isfinite(centre), slope, 0)
