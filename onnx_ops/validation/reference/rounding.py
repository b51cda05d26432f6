"""How quantisers round: as the file says, not at all, or straight through.

A quantiser is a staircase, whose true slope is zero. The straight-through estimate is the exact
gradient of another function: the one in which each rounding error is a constant, and each clipped
value stays clipped. `StraightThrough` is that function, so finite differences can measure it.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

# Equal levels would put a MaxPool or a Relu on its kink. Each is raised by up to this much.
_DITHER = 0.25


def rounds_inside(node: ir.Node) -> bool:
    """Whether a kernel may round its activations, though they come and go as floats."""
    if node.op_type == "MatMulNBits":
        return node.attributes.get_int("accuracy_level", 0) > 1
    return node.op_type in ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")


def is_level_type(dtype: Any) -> bool:
    kind = ir.DataType.from_numpy(dtype) if dtype.kind not in "bcOUS" else None
    return kind is not None and (kind.is_integer() or kind.bitwidth < 16)


def limits(dtype: Any) -> tuple[float, float]:
    found = (ml_dtypes.iinfo if _is_integer(dtype) else ml_dtypes.finfo)(dtype)
    return float(found.min), float(found.max)


def _is_integer(dtype: Any) -> bool:
    return ir.DataType.from_numpy(dtype).is_integer()


def _nearest(steps: Any, zero: Any, dtype: Any) -> tuple[Any, Any]:
    """The levels in float64, and whether they escaped clipping."""
    unclipped = (np.rint(steps) if _is_integer(dtype) else steps) + zero
    clipped = np.clip(unclipped, *limits(dtype))
    levels = clipped if _is_integer(dtype) else clipped.astype(dtype).astype(np.float64)
    return levels, clipped == unclipped


class Rounding:
    """As the file says. `node` is any key that is the same each time that one node runs."""

    is_exact = True

    def begin_pass(self) -> None:
        pass

    def constant(self, node: Hashable, value: Any) -> Any:
        """`value`, through which no gradient passes."""
        return value

    def levels(self, node: Hashable, steps: Any, zero: Any, dtype: Any, clips: bool) -> Any:
        """The levels of values that lie `steps` above `zero`. Without `clips`, all of them fit."""
        return _nearest(steps, zero, dtype)[0].astype(dtype)


class Unrounded(Rounding):
    """Only clipping. No value then jumps by a level when another changes in its last digit."""

    is_exact = False

    def levels(self, node: Hashable, steps: Any, zero: Any, dtype: Any, clips: bool) -> Any:
        return np.clip(steps + zero, *limits(dtype))


class StraightThrough(Rounding):
    """The first pass fixes the rounding errors and what is clipped, and later passes keep them."""

    is_exact = False

    def __init__(self) -> None:
        self._fixed: dict[tuple[Hashable, int], Any] = {}
        self._visits = Counter[Hashable]()  # a node in a loop runs many times in a pass

    def begin_pass(self) -> None:
        self._visits.clear()

    def _next_key(self, node: Hashable) -> tuple[Hashable, int]:
        self._visits[node] += 1
        return node, self._visits[node]

    def constant(self, node: Hashable, value: Any) -> Any:
        return self._fixed.setdefault(self._next_key(node), value)

    def levels(self, node: Hashable, steps: Any, zero: Any, dtype: Any, clips: bool) -> Any:
        if (key := self._next_key(node)) not in self._fixed:
            levels, passes = _nearest(steps, zero, dtype)
            passes = passes | (not clips)
            # It follows from the value, so that a backward pass which quantises again agrees.
            dithered = levels + _DITHER * np.abs(np.sin(1000 * steps))
            self._fixed[key] = np.where(passes, dithered - steps, levels), passes
        offsets, passes = self._fixed[key]
        return offsets + np.where(passes, steps, 0)
