"""Check every gradient against central differences, in a few passes over the model.

The file's gradients are computed in float64 too, so rounding plays no part here; `parity` ties
them to onnxruntime's. All tensors move at once, each in a random direction whose length makes it
change the function as much as any other does. A small tensor thus weighs as much as a large one.
If the change is not the predicted one, halving the group finds the tensor.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_ops.autodiff.manifest import Manifest
from onnx_ops.validation.checks.differences import magnitude
from onnx_ops.validation.checks.differentiated import (
    DifferentiatedFunction,
    refuse_hidden_normalisation,
)
from onnx_ops.validation.model_under_test import Case, ModelUnderTest
from onnx_ops.validation.report import Check, listing

# A gradient may be off by this share of its norm.
TOLERANCE = 2e-4
# The same, behind a node whose slope can be measured only in float32.
COARSE_TOLERANCE = 2e-3
ROUNDS = 2
MAX_REPORTED = 8
# Each tensor changes the function by this share: far above rounding, and too little for kinks.
_CHANGE = 1e-9
# A tensor whose gradient is next to nothing moves by this share of its own size.
_LONGEST_MOVE = 1e-5
_SHORT_STEP = 0.03
_OTHER_STEPS = (100, _SHORT_STEP, 1e4)
_NUDGE = 1e-3
_TINY_EFFECT = 1e-6


@dataclass(frozen=True)
class _Slope:
    """Changes of the function, in units of one tensor's share. `bend` is 0 where it is smooth."""

    predicted: float
    measured: float
    bend: float
    tolerance: float

    @property
    def error(self) -> float:
        return abs(self.measured - self.predicted)

    @property
    def agrees(self) -> bool:
        """Also from one side only: the step to the other side then crossed a kink."""
        return min(self.error, abs(self.error - self.bend)) <= self.tolerance


@dataclass(frozen=True)
class _Suspect:
    """A tensor whose gradient is wrong or, without a `slope`, cannot be judged at this point."""

    name: str
    slope: _Slope | None


class _Prober:
    def __init__(
        self,
        function: DifferentiatedFunction,
        manifest: Manifest,
        residues: dict[str, float],
        bend: float,
    ) -> None:
        self.function, self.allowed_bend = function, bend
        self.rng = np.random.default_rng(0)
        self.gradients = {k: function.outputs[v] for k, v in manifest.gradients.items()}
        self.norms = {name: _norm(g) for name, g in self.gradients.items()}
        self.sizes = {name: typical_size(function.tensor(name)) for name in self.gradients}
        effects = [self.norms[name] * self.sizes[name] for name in self.gradients]
        self.unit = _CHANGE * (max(_norm(function.terms), float(np.median(effects))) or 1)
        self.resolution = {k: max(norm, residues.get(k, 0)) for k, norm in self.norms.items()}

    def suspects(self) -> Iterator[_Suspect]:
        """Those nearest to the output come first, as a broken rule spoils all before it."""
        distances = self.function.distance_from_output()
        names = sorted(self.gradients, key=lambda name: distances.get(name, 0))
        for _ in range(ROUNDS):
            for suspect in self._search({name: self._move(name) for name in names}):
                names.remove(suspect.name)
                yield suspect

    def _move(self, name: str) -> Any:
        """Noise shows an error in any element. The part along the gradient shows a wrong factor."""
        g, norm = self.gradients[name], self.norms[name]
        direction = np.asarray(self.rng.standard_normal(g.shape))
        if norm:
            direction += np.copysign(1 / norm, np.vdot(g, direction)) * g
        longest = _LONGEST_MOVE * self.sizes[name]
        length = min(self.unit / self.resolution[name], longest) if norm else longest
        direction *= length * self.rng.uniform(1, 2)
        return direction

    def _slope(self, moves: dict[str, Any], step: float = 1) -> _Slope:
        up, down = (self.function.change(moves, sign * step) / step for sign in (1, -1))
        predicted = sum(float(np.vdot(self.gradients[name], move)) for name, move in moves.items())
        unit = self.unit
        tolerance = COARSE_TOLERANCE if self.function.evaluator.coarse else TOLERANCE
        return _Slope(
            predicted / unit, (up - down) / 2 / unit, abs(up + down) / 2 / unit, tolerance
        )

    def _search(self, moves: dict[str, Any]) -> Iterator[_Suspect]:
        if not moves or (slope := self._slope(moves)).agrees:
            return
        if slope.bend > 0.1 * slope.error and self._slope(moves, _SHORT_STEP).agrees:
            return
        if len(moves) == 1:
            yield from self._judge(moves, slope)
            return
        pairs = list(moves.items())
        yield from self._search(dict(pairs[: len(pairs) // 2]))
        yield from self._search(dict(pairs[len(pairs) // 2 :]))

    def _judge(self, move: dict[str, Any], first: _Slope) -> Iterator[_Suspect]:
        """A fault looks the same at two step lengths and from both sides. Noise and kinks don't."""
        (name,), slopes = move, [first]
        for step in _OTHER_STEPS:
            slope = self._slope(move, step)
            if slope.error <= slope.tolerance * max(1, abs(slope.measured)):
                return
            for other in slopes:
                steady = abs(slope.measured - other.measured) <= 0.2 * slope.error
                if steady and min(slope.bend, other.bend) <= self.allowed_bend * slope.error:
                    yield _Suspect(name, min(slope, other, key=lambda found: found.bend))
                    return
            slopes.append(slope)
        yield _Suspect(name, None)


def _residues(
    manifest: Manifest, case: Case, function: DifferentiatedFunction, rounds: bool
) -> dict[str, float]:
    """Gradients that are mere rounding, with the norm that they are held against instead.

    A sum that should cancel leaves a residue even in float64, as the file's literals are float32.
    Behind a quantiser any gradient can be far from onnxruntime's, so there it must also be tiny.
    """
    found, scale = {}, _norm(function.terms)
    for name, output in manifest.gradients.items():
        exact, rounded = function.outputs[output], case.outputs[output]
        if exact.shape == rounded.shape and (noise := _norm(rounded - exact)) > 0.1 * _norm(exact):
            is_tiny = noise * typical_size(function.tensor(name)) < _TINY_EFFECT * scale
            if is_tiny or not rounds:
                found[name] = 10 * noise / TOLERANCE
    return found


def _norm(array: Any) -> float:
    return float(np.sqrt(np.vdot(array, array)))


def typical_size(array: Any) -> float:
    """A typical magnitude. A tensor of zeros, or one inside a subgraph, counts as of size 1."""
    if array is None or not array.size:
        return 1.0
    sample = np.abs(array.reshape(-1)[:: 1 + array.size // 4096])
    return float(np.median(np.nan_to_num(sample, posinf=0))) or min(magnitude(array), 1) or 1.0


def check_gradients(
    tested: ModelUnderTest, case: Case, function: DifferentiatedFunction
) -> list[Check]:
    manifest = tested.manifest
    assert manifest is not None
    refuse_hidden_normalisation(tested.model)
    if unusable := list(_unusable(manifest, function)):
        return unusable[:MAX_REPORTED]
    residues = _residues(manifest, case, function, tested.rounds)
    prober, where = _Prober(function, manifest, residues, bend=1e-3), ""
    suspects = list(itertools.islice(_until_unclear(prober.suspects()), MAX_REPORTED))
    if suspects and all(suspect.slope is None for suspect in suspects):
        # At a kink any value between the two slopes will do, so look at a point close by.
        rng = np.random.default_rng(1)
        nudges = {
            name: _NUDGE * prober.sizes[name] * rng.standard_normal(g.shape)
            for name, g in prober.gradients.items()
        }
        nearby = DifferentiatedFunction(
            function.evaluator,
            manifest,
            case.feeds,
            nudges,
            straight_through=function.straight_through,
        )
        prober = _Prober(nearby, manifest, residues, bend=0.2)
        where = f", next to the kink that {suspects[0].name!r} lies on"
        suspects = list(itertools.islice(prober.suspects(), MAX_REPORTED))
    return _findings(prober, suspects, where)


def _until_unclear(suspects: Iterator[_Suspect]) -> Iterator[_Suspect]:
    for suspect in suspects:
        yield suspect
        if suspect.slope is None:
            return


def _unusable(manifest: Manifest, function: DifferentiatedFunction) -> Iterator[Check]:
    for name, output in manifest.gradients.items():
        g, tensor = function.outputs[output], function.tensor(name)
        if not isinstance(g, np.ndarray) or g.dtype.kind != "f":
            yield Check("gradients", "skipped", f"{name!r} is not a tensor of floats", tensor=name)
        elif tensor is not None and g.shape != tensor.shape:
            message = f"{name!r} has the shape {[*tensor.shape]}, but its gradient {[*g.shape]}"
            yield Check("gradients", "failed", message, tensor=name)
        elif not np.isfinite(g).all():
            yield Check(
                "gradients", "failed", f"the gradient of {name!r} is not finite", tensor=name
            )


def _findings(prober: _Prober, suspects: Sequence[_Suspect], where: str) -> list[Check]:
    checks = [
        Check("gradients", "failed", _complaint(suspect.name, suspect.slope), tensor=suspect.name)
        for suspect in suspects
        if suspect.slope is not None
    ]
    if unclear := [repr(suspect.name) for suspect in suspects if suspect.slope is None]:
        message = f"the model is not smooth enough in {listing(unclear)} for finite differences"
        checks.append(Check("gradients", "skipped", message))
    if len(suspects) == MAX_REPORTED:
        checks.append(Check("gradients", "skipped", f"it stopped after {MAX_REPORTED} tensors"))
    count, zeros = len(prober.norms), sum(not norm for norm in prober.norms.values())
    # Where the only doubt is about some tensors' smoothness, the others were still checked.
    if checks and (len(checks) > 1 or len(unclear) in (0, count)):
        return checks
    if zeros == count:
        message = "every gradient is rightly zero on these inputs, which proves little"
        return [*checks, Check("gradients", "warning", message)]
    message = (
        f"{count - len(unclear)} of {count} gradients match central differences in float64{where}"
    )
    message += ", straight through the quantisers" * prober.function.straight_through
    message += f" ({zeros} are zero)" if zeros else ""
    if coarse := list(prober.function.evaluator.coarse):
        message += f", to {COARSE_TOLERANCE:.1%} only, as float32 is used by {listing(coarse, 3)}"
    return [*checks, Check("gradients", "passed", message)]


def _complaint(name: str, slope: _Slope) -> str:
    if slope.predicted == 0:
        how = "it is zero, but the output depends on the tensor"
    elif abs(slope.measured) <= TOLERANCE:
        how = "it predicts a change where central differences find none"
    else:
        how = f"it predicts {slope.predicted / slope.measured:.4g} times the measured change"
    return f"the gradient of {name!r} is wrong: {how}"
