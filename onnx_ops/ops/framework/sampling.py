"""Draw valid inputs for an operator from its signature and its sampler."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx_ops.graph.shapes.tensor_info import Array, DType
from onnx_ops.ops.framework.signature import Slot


@dataclass
class Draw:
    """What a sampler works with. It may change `sizes` and `counts` to suit the attributes.

    `sizes` has the sizes that the signature names, `counts` the number of axes behind each `...`,
    and `present` the names of the inputs that are wanted.
    """

    rng: np.random.Generator
    dtype: DType
    present: Collection[str]
    sizes: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def choose_sizes(self, slots: Sequence[Slot]) -> None:
        """Pick every size that is not set yet."""
        # Inputs of undeclared shape are all square, which suits most arithmetic.
        side = int(self.rng.integers(3, 7))
        for slot in slots:
            for axis in slot.axes:
                if axis.is_several:
                    self.counts.setdefault(axis.name, 2 if len(slot.axes) == 1 else 1)
            for axis in slot.spread(self.counts) or []:
                size = side if slot.has_any_shape else int(self.rng.integers(3, 7))
                self.sizes.setdefault(axis.name, size)

    def offsets(self, sequences: int, rows: int) -> Array:
        """Offsets that cut `rows` rows into `sequences` uneven sequences, some perhaps empty."""
        cuts = np.sort(self.rng.integers(0, rows + 1, max(sequences - 1, 0)))
        return np.concatenate([[0], cuts, [rows]]).astype(np.int64)[: sequences + 1]

    def noise(self, shape: Sequence[int], dtype: DType | None = None) -> Array:
        """Standard normal values, or small integers."""
        dtype = self.dtype if dtype is None else dtype
        if dtype.kind == "f":
            return np.asarray(self.rng.standard_normal(tuple(shape)), dtype)
        return np.asarray(self.rng.integers(-9 if dtype.kind == "i" else 0, 10, shape), dtype)

    def complete(self, slots: Sequence[Slot], chosen: Mapping[str, Any]) -> dict[str, Array]:
        """The wanted inputs: those in `chosen`, and noise for the rest."""
        self.choose_sizes(slots)
        arrays = {}
        for slot in slots:
            if slot.name not in self.present:
                continue
            dtype = slot.dtype(self.dtype)
            if slot.name in chosen:
                arrays[slot.name] = np.asarray(chosen[slot.name], dtype)
            else:
                axes = slot.spread(self.counts) or []
                shape = [axis.scale * self.sizes[axis.name] + axis.offset for axis in axes]
                # 0 is the one index or length that is valid whatever it refers to.
                arrays[slot.name] = (
                    np.zeros(shape, dtype) if slot.kind == "int64" else self.noise(shape, dtype)
                )
        return arrays
