"""What a JVP, Jacobian or per-sample file says that a move does, and what the move really does."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from onnx_ops.autodiff.transforms.record import DerivativeRecord
from onnx_ops.errors import OnnxOpsError
from onnx_ops.validation.model_under_test import Arrays
from onnx_ops.validation.reference import Evaluator, NoReference
from onnx_ops.validation.reference.rounding import StraightThrough

Moves = Mapping[str, Any]


class WrongShapeError(OnnxOpsError):
    """What the file gives for the tensor `name` cannot be its derivative."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(cause)
        self.name = name


class Predictions:
    """The file at `feeds`, in float64, with `nudges` added to the named tensors.

    `value` is what it differentiates, as one row for each sample, or as a single row. `tensors`
    has those of `wrt`. Elements of `value` that are not finite count as zeros that never move.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        record: DerivativeRecord,
        feeds: Arrays,
        nudges: Moves | None = None,
    ) -> None:
        self.evaluator, self.record, self._feeds = evaluator, record, feeds
        # A shift of zero makes even a scalar weight float64.
        self._shifts = dict.fromkeys(record.wrt, 0.0) | dict(nudges or {})
        wanted = [*record.of, *record.wrt, *record.outputs]
        self._run = partial(evaluator.run, shifts=self._shifts)
        self._found = self._run(feeds, wanted)
        if evaluator.rounds:
            self._run = partial(self._run, rounding=StraightThrough())
            self._found = self._run(feeds, wanted)
        for name, x in self._found.items():
            if not isinstance(x, np.ndarray) or x.dtype.kind != "f":
                raise NoReference(f"{name!r} is not a tensor of floats")
        if merged := [name for name, axis in record.sample_axes.items() if axis is None]:
            raise NoReference(f"the samples of {merged[0]!r} are merged with another axis")
        self.tensors = {name: self._found[name] for name in record.wrt}
        self._count = self._sample_count()
        # Where samples mix, one's result leaves out what it does to the inputs of the others.
        own_rows = record.samples_mix and not record.sample_axes.keys().isdisjoint(record.wrt)
        self._judged = (np.arange(self._count) == self._count // 2) | (not own_rows)
        self.value = self._rows(self._found, self._found)

    def _sample_count(self) -> int:
        if not self.record.sample_axes:
            return 1
        name, output = next(iter(self.record.wrt.items()))
        count = int(next(iter(self._found[output].shape), 0))
        if not count and self._found[output].ndim:
            raise NoReference("the batch is empty")
        for key, axis in self.record.sample_axes.items():
            shape = self._found[key].shape
            if not count or not 0 <= (axis or 0) < len(shape) or shape[axis or 0] % count:
                raise WrongShapeError(name, f"{output!r} does not have a row for each sample")
        return count

    def _by_sample(self, name: str, x: Any) -> Any:
        if (axis := self.record.sample_axes.get(name)) is None:
            return x.reshape(1, x.size)
        return np.stack(np.split(x, self._count, axis)).reshape(self._count, x.size // self._count)

    def _rows(self, outputs: Arrays, centre: Arrays) -> Any:
        """The tensors of `of` in the form of `value`."""
        parts = []
        for name, cotangent in self.record.of.items():
            y = np.where(np.abs(centre[name]) < 1e30, outputs[name], 0)  # masks do not move
            if self.record.kind == "per-sample gradient":
                terms = y if cotangent is None else y * self._feeds[cotangent]
                parts.append(self._by_sample(name, terms).sum(1, keepdims=True))
            else:
                parts.append(self._by_sample(name, y))
        is_summed = self.record.kind == "per-sample gradient"
        return self._of_judged(sum(parts) if is_summed else np.concatenate(parts, 1))

    def _of_judged(self, rows: Any) -> Any:
        return rows * self._judged[:, None]

    def restricted(self, name: str, move: Any) -> Any:
        """`move`, without the part whose effect the file leaves out."""
        if (axis := self.record.sample_axes.get(name)) is None:
            return move
        pairs = zip(np.split(move, self._count, axis), self._judged, strict=True)
        return np.concatenate([part * is_judged for part, is_judged in pairs], axis)

    def change(self, moves: Moves, factor: float) -> Any:
        """How `value` changes as the named tensors move."""
        shifts = self._shifts | {k: self._shifts[k] + factor * move for k, move in moves.items()}
        outputs = self._run(self._feeds, list(self.record.of), shifts=shifts)
        if any(y.shape != self._found[name].shape for name, y in outputs.items()):
            return np.full_like(self.value, np.nan)
        with np.errstate(all="ignore"):
            return self._rows(outputs, self._found) - self.value

    def predicted(self, moves: Moves) -> Any:
        """The slope of `value` along `moves`, by the file."""
        with np.errstate(all="ignore"):
            if self.record.kind == "jvp":
                return self._pushed(moves)
            rows = sum(self._applied(name, move) for name, move in moves.items())
            if self.record.kind == "jacobian":
                (name,) = self.record.of
                rows = np.where(self._by_sample(name, np.abs(self._found[name])) < 1e30, rows, 0)
            return self._of_judged(rows)

    def _pushed(self, moves: Moves) -> Any:
        tangents = {
            given: np.asarray(moves[name]) if name in moves else np.zeros_like(self.tensors[name])
            for name, given in self.record.wrt.items()
        }
        names = {name: str(tangent) for name, tangent in self.record.of.items()}
        found = self._run(self._feeds | tangents, list(names.values()))
        for name, tangent in names.items():
            if np.shape(found[tangent]) != self._found[name].shape:
                raise WrongShapeError(name, f"{tangent!r} does not have the shape of {name!r}")
        return self._rows({name: found[tangent] for name, tangent in names.items()}, self._found)

    def _applied(self, name: str, move: Any) -> Any:
        output = self.record.wrt[name]
        matrices, vectors = self._found[output], self._by_sample(name, np.asarray(move))
        shape = (*self.value.shape, vectors.shape[1])
        whole = (*self._found[next(iter(self.record.of))].shape, *self.tensors[name].shape)
        if matrices.size != np.prod(shape) or not (
            self.record.sample_axes or matrices.shape == whole
        ):
            raise WrongShapeError(
                name, f"{output!r} has the shape {[*matrices.shape]}, which does not fit {name!r}"
            )
        return (matrices.reshape(shape) @ vectors[..., None])[..., 0]
