"""Read an operator's inputs and attributes off the parameters of its Python functions."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx_ops.errors import InputError, suggest
from onnx_ops.ops.framework.attributes import REQUIRED, Attribute
from onnx_ops.ops.framework.signature import Slot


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


def gradient_signature(
    function: Callable[..., Any],
    inputs: Sequence[Slot],
    outputs: Sequence[Slot],
    attributes: Collection[str],
) -> tuple[list[Slot], list[Slot]]:
    """The inputs and outputs of `function`, the gradient of an operator with this signature."""
    known = {slot.name: slot for slot in inputs}
    for slot in outputs:
        for name in (slot.name, f"{slot.name}_grad"):
            known[name] = replace(slot, name=name, optional=bool(slot.needs), needs=None)
    taken = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in known:
            optional = known[name].optional or parameter.default is None
            taken[name] = replace(known[name], optional=optional)
        elif name not in attributes and parameter.kind != parameter.VAR_KEYWORD:
            listing = ", ".join([*known, *attributes])
            raise InputError(f"its gradient takes {name!r}", remedy=f"Choose from {listing}")
    if taken.keys().isdisjoint(f"{slot.name}_grad" for slot in outputs):
        raise InputError(f"its gradient must take '{outputs[0].name}_grad'")
    values = [slot for slot in inputs if slot.is_value]
    if missing := [slot.name for slot in values if slot.optional and slot.name not in taken]:
        raise InputError(f"its gradient must take the optional input {missing[0]!r}")
    gradients = [
        Slot(f"{slot.name}_grad", slot.kind, slot.axes, needs=slot.name if slot.optional else None)
        for slot in values
    ]
    return list(taken.values()), gradients


def taken_by(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}
