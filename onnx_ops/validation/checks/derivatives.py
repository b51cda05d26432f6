"""Check a JVP, Jacobian or per-sample file against central differences in float64.

Each of them predicts how something changes as the tensors in `wrt` move. All that are claimed move
at once, and every element of the change is compared. Halving the group finds a wrong tensor.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnx_ops.autodiff.transforms.record import DerivativeRecord
from onnx_ops.graph.files.checks import every_node, label
from onnx_ops.validation.checks.differentiated import is_normalised_ctc
from onnx_ops.validation.checks.gradients import (
    COARSE_TOLERANCE,
    MAX_REPORTED,
    TOLERANCE,
    typical_size,
)
from onnx_ops.validation.checks.predictions import Moves, Predictions, WrongShapeError
from onnx_ops.validation.model_under_test import Case, ModelUnderTest
from onnx_ops.validation.reference import Evaluator, NoReference
from onnx_ops.validation.reference.steps import NoKernel
from onnx_ops.validation.report import Check, listing

# Steps are shares of a tensor's typical size. The others are for kinks, and for rounding.
_STEPS = (1e-7, 3e-9, 1e-5)
_NUDGE = 1e-3
# Not even the longest step resolves a slope below this share of the value.
_ROUNDING = 1e-9
# A JVP's file must run again for each group of tensors whose share of the change is weighed.
_MOST_GROUPS = 16
_NAMES = {"jvp": "JVP", "jacobian": "Jacobian", "per-sample gradient": "per-sample gradient"}


def check_derivatives(tested: ModelUnderTest, case: Case) -> list[Check]:
    record = tested.derivative
    assert record is not None
    try:
        for node in filter(is_normalised_ctc, every_node(tested.model)):
            raise NoReference("`norm_by_times` is not a derivative", node=label(node))
        try:
            return _check(tested.evaluator, record, case)
        except NoKernel:
            return _check(tested.mixed_evaluator, record, case)
    except NoReference as error:
        return [Check("gradients", "skipped", str(error), error.node)]
    except WrongShapeError as error:
        return [Check("gradients", "failed", error.cause, tensor=error.name)]


def _check(evaluator: Evaluator, record: DerivativeRecord, case: Case) -> list[Check]:
    what, rng = _NAMES[record.kind], np.random.default_rng(0)
    prober = _Prober(Predictions(evaluator, record, case.feeds), rng)
    if spoilt := [name for name, x in prober.effects.items() if not np.isfinite(x)]:
        message = f"the {what} for {listing(list(map(repr, spoilt)))} is not finite"
        return [Check("gradients", "failed", message, tensor=spoilt[0])]
    found, where = prober.suspects(), ""
    if found and not any(found.values()):
        # At a kink any value between the two slopes will do, so look at a point close by.
        where = f", next to the kink that {next(iter(found))!r} lies on"
        nudges = {name: _NUDGE * move for name, move in prober.moves.items()}
        prober = _Prober(Predictions(evaluator, record, case.feeds, nudges), rng)
        found = prober.suspects()
    checks = [
        Check("gradients", "failed", f"the {what} for {name!r} is wrong: {fault}", tensor=name)
        for name, fault in found.items()
        if fault
    ]
    if unclear := [repr(name) for name, fault in found.items() if not fault]:
        message = f"the model is not smooth enough in {listing(unclear)} for finite differences"
        checks.append(Check("gradients", "skipped", message))
    if len(found) == MAX_REPORTED:
        checks.append(Check("gradients", "skipped", f"it stopped after {MAX_REPORTED} tensors"))
    if checks:
        return checks
    if not any(prober.effects.values()):
        message = f"every {what} is rightly zero on these inputs, which proves little"
        return [Check("gradients", "warning", message)]
    count = len(record.wrt)
    tensors = repr(next(iter(record.wrt))) if count == 1 else f"each of {count} tensors"
    message = f"the {what} for {tensors} matches central differences in float64{where}"
    message += ", straight through the quantisers" * evaluator.rounds
    if coarse := list(evaluator.coarse):
        message += f", to {COARSE_TOLERANCE:.1%} only, as float32 is used by {listing(coarse, 3)}"
    return [Check("gradients", "passed", message)]


class _Prober:
    """`moves` are scaled so that each tensor, or group of them, changes the result as much."""

    def __init__(self, predictions: Predictions, rng: np.random.Generator) -> None:
        self._predictions = predictions
        self.moves = {
            name: predictions.restricted(name, typical_size(x) * rng.standard_normal(x.shape))
            for name, x in predictions.tensors.items()
        }
        names, self.effects = list(self.moves), dict[str, float]()
        count = _MOST_GROUPS if predictions.record.kind == "jvp" else len(names)
        length = -(-len(names) // count)
        for start in range(0, len(names), length):
            group = {name: self.moves[name] for name in names[start : start + length]}
            self.effects |= dict.fromkeys(group, _norm(predictions.predicted(group)))
        # What a tensor does far less than the others may be only a rounding of the file's literals.
        largest = max(self.effects.values())
        self._unit = max(float(np.median([*self.effects.values()])), 1e-3 * largest)

    def suspects(self) -> dict[str, str]:
        """Each tensor that does not match, with its fault, or "" if differences cannot tell."""
        unit = self._unit
        moves = {
            name: move * (unit / max(self.effects[name], 1e-2 * unit) if unit else 1)
            for name, move in self.moves.items()
        }
        return dict(itertools.islice(self._search(moves, list(moves)), MAX_REPORTED))

    def _search(self, moves: Moves, names: Sequence[str]) -> Iterator[tuple[str, str]]:
        group = {name: moves[name] for name in names}
        predicted, slopes = self._predictions.predicted(group), []
        for step in _STEPS:
            up, down = (self._predictions.change(group, s * step) / step for s in (1, -1))
            measured, bend = (up - down) / 2, _norm(up + down) / 2
            error = _norm(measured - predicted)
            tolerance = COARSE_TOLERANCE if self._predictions.evaluator.coarse else TOLERANCE
            if error <= tolerance * self._unit + _ROUNDING * _norm(self._predictions.value):
                return
            slopes.append((measured, bend, error))
        if len(names) > 1:
            yield from self._search(moves, names[: len(names) // 2])
            yield from self._search(moves, names[len(names) // 2 :])
            return
        # A fault looks the same at two step lengths and from both sides. Noise and kinks do not.
        for (a, bend, error), (b, other_bend, _) in itertools.combinations(slopes, 2):
            if _norm(a - b) <= 0.2 * error and min(bend, other_bend) <= 1e-2 * error:
                yield names[0], _complaint(predicted, a)
                return
        yield names[0], ""


def _norm(array: Any) -> float:
    return float(np.sqrt(np.vdot(array, array)))


def _complaint(predicted: Any, measured: Any) -> str:
    if not _norm(predicted):
        return "it is zero, but the output depends on the tensor"
    if _norm(measured) <= TOLERANCE * _norm(predicted):
        return "it predicts a change where central differences find none"
    return f"it misses the measured change by {_norm(predicted - measured) / _norm(measured):.2%}"
