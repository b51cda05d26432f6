"""An operator's inputs and outputs, written like `"float[B,3*D]"`, and its attributes."""

from __future__ import annotations

import inspect
import json
import numbers
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import UnionType
from typing import Any, Literal

import numpy as np

from onnx_ops.errors import InputError, suggest
from onnx_ops.graph.facts import DType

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
        shape = "" if self.shape_text == f"[...{self.name}]" else self.shape_text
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


REQUIRED = inspect.Parameter.empty
_KIND_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    tuple: "a list of numbers",
}


@dataclass(frozen=True)
class Attribute:
    """A setting that is fixed when the graph is built. `kind` is `tuple` for a list of numbers."""

    name: str
    kind: type
    default: Any = REQUIRED
    choices: tuple[Any, ...] = ()

    @staticmethod
    def of(parameter: inspect.Parameter) -> Attribute:
        """The type is that of the annotation, else of the default. `Literal` lists choices."""
        hint = parameter.annotation
        if typing.get_origin(hint) in (UnionType, typing.Union):
            hint = typing.get_args(hint)[0]
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        kind = type(choices[0]) if choices else typing.get_origin(hint) or hint
        if kind is REQUIRED:
            kind = type(parameter.default)
        kind = tuple if kind in (list, Sequence) else kind
        if kind not in _KIND_NAMES:
            raise InputError(
                f"the attribute {parameter.name!r} has no usable type",
                remedy="Annotate it as bool, int, float, str, a tuple of numbers or a Literal",
            )
        return Attribute(parameter.name, kind, parameter.default, choices)

    def check(self, value: Any) -> Any:
        """`value` as a plain Python value of the right type."""
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if value is None and self.default is None:
            return None
        if not self._fits(value) or (self.choices and value not in self.choices):
            wanted = " or ".join(map(repr, self.choices)) or _KIND_NAMES[self.kind]
            raise InputError(f"the attribute {self.name!r} must be {wanted}, not {value!r}")
        return self.kind(value)

    def _fits(self, value: Any) -> bool:
        if self.kind is bool:
            return isinstance(value, int) and value in (0, 1)
        if self.kind is tuple:
            listed = isinstance(value, list | tuple)
            return listed and all(isinstance(item, numbers.Real) for item in value)
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            return False
        accepted = (int, float) if self.kind is float else self.kind
        return isinstance(value, accepted) and not isinstance(value, bool)

    def parse(self, text: str) -> Any:
        """The value that `text` spells on a command line."""
        if self.kind is str:
            return self.check(text.lower() if text.lower() in self.choices else text)
        spelt = f"[{text.strip('[]() ')}]" if self.kind is tuple else text.lower()
        try:
            value = float(text) if self.kind is float else json.loads(spelt)
        except ValueError:
            value = text
        return self.check(value)


def find_attribute(attributes: Mapping[str, Attribute], name: str) -> Attribute:
    if name not in attributes:
        listing = f"It has {', '.join(attributes) or 'none'}"
        raise InputError(
            f"there is no attribute {name!r}", remedy=suggest(name, attributes) or listing
        )
    return attributes[name]


def node_attribute(value: Any) -> Any:
    """A checked value as a node holds it. ONNX's own float attributes have only 32 bits."""
    items = value if isinstance(value, tuple) else [value]
    with np.errstate(over="ignore"):
        rounded = any(isinstance(x, float) and float(np.float32(x)) != x for x in items)
    if rounded or len({type(item) for item in items}) > 1:
        return np.array(value, np.float64)
    return int(value) if isinstance(value, bool) else value


def read_signature(
    function: Callable[..., Any], inputs: Mapping[str, str], outputs: Mapping[str, str] | None
) -> tuple[list[Slot], list[Slot], dict[str, Attribute]]:
    """The inputs, outputs and attributes of a NumPy function that is described as given."""
    slots, attributes = [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InputError(f"its parameter {name!r} cannot be passed by name")
        if name in ("impl", "grad"):
            raise InputError(f"the parameter name {name!r} is reserved")
        plain = parameter.default is None or parameter.default is REQUIRED
        if name in inputs or (plain and parameter.kind != parameter.KEYWORD_ONLY):
            slot = Slot.parse(name, inputs.get(name, "float"))
            slots.append(replace(slot, optional=slot.optional or parameter.default is None))
        else:
            attributes[name] = Attribute.of(_with_evaluated_hint(parameter, function))
    names = [slot.name for slot in slots]
    if not slots or outputs == {}:
        raise InputError("it needs at least one input and one output")
    results = [Slot.parse(name, text) for name, text in (outputs or {}).items()]
    for name in [*inputs, *(slot.needs for slot in results if slot.needs)]:
        if name not in names:
            raise InputError(f"it has no input {name!r}", remedy=suggest(name, names))
    results = results or [Slot("out", slots[0].kind, slots[0].axes)]
    if repeated := [slot.name for slot in results if slot.name in names]:
        raise InputError(f"an input and an output are both named {repeated[0]!r}")
    return slots, results, attributes


def _with_evaluated_hint(
    parameter: inspect.Parameter, function: Callable[..., Any]
) -> inspect.Parameter:
    """Under `from __future__ import annotations`, an annotation is a string."""
    if not isinstance(parameter.annotation, str):
        return parameter
    return parameter.replace(annotation=typing.get_type_hints(function)[parameter.name])
