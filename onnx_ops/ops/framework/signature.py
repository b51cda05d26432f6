"""An operator's inputs and outputs, written like `"float[B,3*D]"`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_ops.errors import InputError
from onnx_ops.graph.shapes.tensor_info import DType

FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
VALUE_TYPES = {"float": FLOATS, "number": (*FLOATS, np.dtype(np.int32), np.dtype(np.int64))}
_FIXED_TYPES = "bool float16 float32 float64 int8 int16 int32 int64 uint8".split()
_SLOT = re.compile(r"(optional )?(\w+)(?:\[(.*)\])?(?: if (\w+))?")
_AXIS = re.compile(r"(?:([1-9]\d*)\*)?([A-Za-z]\w*|\.\.\.\w*)(?:\+(\d+))?")


@dataclass(frozen=True)
class Axis:
    """A size of `scale * name + offset`. A name that starts with `...` stands for several axes."""

    name: str
    scale: int = 1
    offset: int = 0

    @property
    def is_several(self) -> bool:
        return self.name.startswith("...")

    def __str__(self) -> str:
        if not self.name:
            return str(self.offset)
        scaled = self.name if self.scale == 1 else f"{self.scale}*{self.name}"
        return f"{scaled}+{self.offset}" if self.offset else scaled


@dataclass(frozen=True)
class Slot:
    """An input or an output. An output with `needs` exists only if that input is given."""

    name: str
    kind: str
    axes: tuple[Axis, ...]
    optional: bool = False
    needs: str | None = None

    @staticmethod
    def parse(name: str, text: str) -> Slot:
        unreadable = InputError(
            f"{text!r} does not describe a tensor",
            node=name,
            remedy='Write it like "float[B,...]", "int64[B+1]" or "optional float[1,3*D]"',
        )
        match = _SLOT.fullmatch(str(text).strip())
        if match is None or match[2] not in (*VALUE_TYPES, *_FIXED_TYPES):
            raise unreadable
        axes = []
        listed = f"...{name}" if match[3] is None else match[3].replace(" ", "")
        for item in filter(None, listed.split(",")):
            if item.isdigit():
                axes.append(Axis("", 0, int(item)))
            elif parts := _AXIS.fullmatch(item):
                axes.append(Axis(parts[2], int(parts[1] or 1), int(parts[3] or 0)))
            else:
                raise unreadable
        if sum(axis.is_several for axis in axes) > 1:
            raise unreadable
        return Slot(name, match[2], tuple(axes), bool(match[1]), match[4])

    @property
    def is_value(self) -> bool:
        """Whether it has the type that the operator computes in, and so can have a gradient."""
        return self.kind in VALUE_TYPES

    @property
    def has_any_shape(self) -> bool:
        return self.axes == (Axis(f"...{self.name}"),)

    @property
    def shape_text(self) -> str:
        return f"[{','.join(map(str, self.axes))}]"

    def dtype(self, value_type: DType) -> DType:
        return value_type if self.is_value else np.dtype(self.kind)

    def spread(self, counts: Mapping[str, int]) -> list[Axis] | None:
        """One `Axis` for each axis, given how many each `...` stands for."""
        axes: list[Axis] = []
        for axis in self.axes:
            if not axis.is_several:
                axes.append(axis)
            elif axis.name in counts:
                axes += [Axis(f"{axis.name[3:] or 'dim'}_{i}") for i in range(counts[axis.name])]
            else:
                return None
        return axes

    def __str__(self) -> str:
        shape = "" if self.has_any_shape else self.shape_text
        condition = f" if {self.needs}" if self.needs else ""
        return f"{'optional ' * self.optional}{self.kind}{shape}{condition}"


def axis_counts(slots: Sequence[Slot], ranks: Mapping[str, int]) -> dict[str, int]:
    """How many axes each `...` stands for. Refuses a rank that does not fit."""
    counts: dict[str, int] = {}
    for slot in slots:
        if (rank := ranks.get(slot.name)) is not None:
            for axis in slot.axes:
                if axis.is_several:
                    counts.setdefault(axis.name, max(0, rank - len(slot.axes) + 1))
            if len(slot.spread(counts) or []) != rank:
                raise InputError(
                    f"{slot.name} must have the shape {slot.shape_text}, but has rank {rank}"
                )
    return counts


@dataclass(frozen=True)
class Source:
    """The axis of an input from which a named size is read."""

    input: str
    index: int
    axis: Axis

    def size_of(self, axis: Axis, own_size: Any) -> Any:
        """The size of `axis`, given the size of this one as an `int` or a tensor."""
        size = own_size if axis.scale == 1 else own_size * axis.scale
        shift = axis.offset - self.axis.offset * axis.scale
        return size + shift if shift else size


def size_sources(axes: Mapping[str, Sequence[Axis]]) -> dict[str, Source]:
    """For each named size, the first input that shows it plainly, or else with an offset."""
    sources = [
        Source(name, index, axis)
        for name, listed in axes.items()
        for index, axis in enumerate(listed)
        if axis.scale == 1
    ]
    found: dict[str, Source] = {}
    for source in sorted(sources, key=lambda source: source.axis.offset != 0):
        found.setdefault(source.axis.name, source)
    return found
