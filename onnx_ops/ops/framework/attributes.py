"""An operator's attributes: their types, their checks and their spellings."""

from __future__ import annotations

import inspect
import json
import numbers
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, Literal

import numpy as np

from onnx_ops.errors import InputError, suggest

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
