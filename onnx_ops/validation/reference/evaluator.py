"""Evaluate a model in float64, whole or only behind the tensors that were moved."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_ops.errors import InputError, suggest
from onnx_ops.graph.files.checks import opsets
from onnx_ops.graph.files.models import ModelLike, load
from onnx_ops.validation.reference.kernels import widen
from onnx_ops.validation.reference.linearised import Function
from onnx_ops.validation.reference.rounding import Rounding
from onnx_ops.validation.reference.steps import Context, Frame, Program, Step, Values, moved


class Evaluator:
    """`Evaluator(model).run(feeds)` gives the outputs by name, with floats in float64.

    `shifts` adds an array to any named tensor: an input, a weight or an intermediate one.
    An `ir.Model` is used as it is, so its nodes must be in order. `fallback` makes a function for
    a node that has no reference. `coarse` lists the nodes whose slopes were measured in float32.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        time_limit: float = float("inf"),
        fallback: Callable[[Step], Function] | None = None,
    ) -> None:
        self.model = model if isinstance(model, ir.Model) else load(model)
        self.time_limit = time_limit
        self._context = Context(self.model, fallback)
        self.coarse = self._context.coarse.keys()
        self._main = Program(self.model.graph, Frame(self._context, opsets(self.model)))
        self.steps = self._main.steps
        self._named: dict[str, ir.Value] = {
            str(value.name): value
            for graph in reversed(list(self.model.graphs()))
            for value in (
                *graph.inputs,
                *graph.initializers.values(),
                *(output for node in graph for output in node.outputs),
            )
        }

    @property
    def rounds(self) -> bool:
        """Whether a pass so far has met a quantiser."""
        return bool(self._context.quantisers.types)

    def quantises(self, step: Step) -> bool:
        """Whether `step` has rounded to levels."""
        return step.call in self._context.quantisers.types

    def value(self, name: str) -> ir.Value:
        if name not in self._named:
            raise InputError(f"there is no tensor {name!r}", remedy=suggest(name, self._named))
        return self._named[name]

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        shifts: Mapping[str, Any] | None = None,
        rounding: Rounding | None = None,
    ) -> dict[str, Any]:
        """Only the nodes that `outputs` need are evaluated."""
        wanted = list(self.model.graph.outputs if outputs is None else map(self.value, outputs))
        by_value = {self.value(name): shift for name, shift in (shifts or {}).items()}
        values = self.start(feeds, by_value)
        self.advance(self.needed(wanted), values, by_value, keep=wanted, rounding=rounding)
        return {str(value.name): widen(values[value]) for value in wanted}

    def start(self, feeds: Mapping[str, Any], shifts: Mapping[ir.Value, Any]) -> Values:
        """The initializers and the inputs."""
        values = {value: self._context.stored(value) for value in self._main.stored}
        values |= {self.value(name): widen(array) for name, array in feeds.items()}
        return values | {x: moved(values[x], shifts[x]) for x in shifts if x in values}

    def needed(self, wanted: Iterable[ir.Value]) -> list[Step]:
        values, steps = set(wanted), []
        for step in reversed(self.steps):
            if not values.isdisjoint(step.outputs):
                steps.append(step)
                values.update(step.reads)
        return steps[::-1]

    def advance(
        self,
        steps: Sequence[Step],
        values: Values,
        shifts: Mapping[ir.Value, Any],
        *,
        keep: Iterable[ir.Value] | None = None,
        after: Callable[[Step, Values], None] | None = None,
        rounding: Rounding | None = None,
    ) -> None:
        """Run `steps` on `values`. With `keep`, other tensors are dropped after their last use.

        Another `rounding` than the file's needs an exact pass before it, for the levels' types.
        """
        self._context.quantisers.rounding = rounding or Rounding()
        self._context.quantisers.rounding.begin_pass()
        self._context.shifts = shifts
        self._context.deadline = time.monotonic() + self.time_limit
        kept = set(keep or ())
        last_use = {} if keep is None else {x: s for s in steps for x in (*s.outputs, *s.reads)}
        with np.errstate(all="ignore"):
            for step in steps:
                step.run(values)
                if after is not None:
                    after(step, values)
                for value in (*step.reads, *step.outputs):
                    if last_use.get(value) is step and value not in kept:
                        values.pop(value, None)
