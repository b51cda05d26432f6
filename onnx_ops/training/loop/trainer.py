"""Train a model's weights, and get the same model back."""

import gc
import math
import signal
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import onnx

from onnx_ops import runtime
from onnx_ops.errors import InputError
from onnx_ops.graph.builder import as_tensor
from onnx_ops.graph.files.models import FilePath, ModelLike, load, save, weight_bytes
from onnx_ops.training.arguments import require_count, require_number
from onnx_ops.training.batches import Batch
from onnx_ops.training.loop import checkpoints
from onnx_ops.training.loop.device import BatchRunner, Device, Values
from onnx_ops.training.loop.state import State, Sums
from onnx_ops.training.losses.named import LossLike
from onnx_ops.training.optim.optimizers import Optimizer
from onnx_ops.training.optim.schedules import Schedule
from onnx_ops.training.optim.update import UpdateConfig
from onnx_ops.training.training_graph import build_training_graph, pose_for_evaluation
from onnx_ops.training.weights.parameters import Patterns
from onnx_ops.training.weights.write_back import SourceModel, fingerprint

_BYTES_WORTH_COLLECTING = 2**22


class Trainer:
    """Holds a model's weights and its optimiser's state on the provider's device.

    `lr` may be changed between steps. `batches`, `skipped_steps` and `too_short` (CTC samples
    with too few frames for their labels) count from the start of training. `gradient_norm` is
    that of the last update, before clipping.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        loss: LossLike,
        optimizer: str | Optimizer = "adamw",
        lr: float = 1e-3,
        clip_norm: float | None = None,
        wrt: Patterns = None,
        of: str | None = None,
        schedule: Schedule | None = None,
        update_batch_norm: bool = False,
        accumulate: int = 1,
        provider: str = "cpu",
        threads: int | None = None,
    ) -> None:
        recipe = UpdateConfig.of(optimizer, clip_norm, schedule)
        require_number("lr", lr)
        require_count("accumulate", accumulate)
        self.lr = lr
        self.batches = self.skipped_steps = self.too_short = 0
        self.gradient_norm = math.nan
        self._accumulate, self._pending = int(accumulate), 0
        self._loss, self._of = loss, of
        self._optimizer = f"{recipe.optimizer.name} {[*map(float, recipe.optimizer.betas)]}"
        self._device = Device(runtime.device(provider), threads)

        problem = build_training_graph(load(model), loss, of, wrt, update_batch_norm)
        self._changing, self._measured = list(problem.weights), set(problem.measured)
        self._original = SourceModel(model, problem.model, self._changing)
        self._fingerprint = fingerprint(problem.model)
        self._runner = BatchRunner(problem, problem.reports | problem.measured, self._device)
        self._state = State(problem, recipe, self._device)
        self._sums = Sums(problem, self._device) if accumulate > 1 else None
        if weight_bytes(problem.model.source) > _BYTES_WORTH_COLLECTING:
            # A graph is full of reference cycles, and this one holds a copy of every weight.
            del problem
            gc.collect()

    @property
    def steps(self) -> int:
        """How many updates were made. The schedule counts these."""
        return int(self._state.values["step"].numpy())

    def step(self, batch: Batch) -> float:
        """Learn from a dict of arrays, and return its loss before the update.

        With `accumulate=n`, every nth call updates the weights, with the mean of n gradients.
        """
        require_number("lr", self.lr)
        results = self._runner.run(batch, self._state.values, self._measured)
        too_short = int(results["too_short"].numpy()) if "too_short" in results else 0
        with _uninterrupted():
            skipped = self._learn(results)
            self.batches += 1
            self.skipped_steps += skipped
            self.too_short += too_short
        if skipped:
            cause = f"the gradient is not finite at batch {self.batches}, so the step was skipped"
            warnings.warn(cause, RuntimeWarning, stacklevel=2)
        if too_short and too_short == self.too_short:
            cause = (
                f"{too_short} of the samples of batch {self.batches} had too few frames for their "
                "labels, and added nothing to the loss; further ones are only counted"
            )
            warnings.warn(cause, RuntimeWarning, stacklevel=2)
        return float(results["loss"].numpy())

    def _learn(self, measured: Values) -> bool:
        if self._sums is not None:
            self._sums.add(measured, restart=not self._pending)
            self._pending = (self._pending + 1) % self._accumulate
            if self._pending:
                return False
            measured = self._sums.values
        self.gradient_norm, skipped = self._state.update(measured, self.lr, 1 / self._accumulate)
        return skipped

    def evaluate(self, batches: Batch | Iterable[Batch]) -> dict[str, float]:
        """The mean `loss` of the current weights, and the loss's metric. Nothing changes.

        The metric is `error_rate` for ctc, and `accuracy` for cross-entropy and bce.
        """
        totals = Counter[str]()
        for batch in [batches] if isinstance(batches, Mapping) else batches:
            results = self._evaluator.run(batch, self._state.values)
            totals.update({name: value.numpy().item() for name, value in results.items()})
        if not totals:
            raise InputError("there is no batch to evaluate")
        return {
            name: total / (totals[f"{name}/count"] or math.nan)
            if f"{name}/count" in totals
            else total
            for name, total in totals.items()
            if not name.endswith("/count")
        }

    @cached_property
    def _evaluator(self) -> BatchRunner:
        problem = pose_for_evaluation(self._original.lazily(), self._loss, self._of, self._changing)
        objective = problem.objective
        count = as_tensor(objective.count)
        outputs = {
            "loss": objective.value * count.astype(objective.value.dtype),
            "loss/count": count,
        }
        for name, metric in objective.metrics.items():
            outputs[name], outputs[f"{name}/count"] = map(as_tensor, metric())
        return BatchRunner(problem, outputs | objective.reports, self._device)

    def to_proto(self) -> onnx.ModelProto:
        """The original model, with only its weights changed."""
        return self._original.with_weights(lambda n: self._state.values[f"weight/{n}"].numpy())

    def save(self, path: FilePath) -> None:
        """Write the original model, with only its weights changed."""
        save(self.to_proto(), path)

    def save_checkpoint(self, path: FilePath, notes: Mapping[str, Any] | None = None) -> None:
        """Write all that is needed to go on. `notes` are stored as JSON, for the caller."""
        header = checkpoints.Header(
            model=self._fingerprint,
            optimizer=self._optimizer,
            lr=float(self.lr),
            accumulate=self._accumulate,
            batches=self.batches,
            pending=self._pending,
            skipped_steps=self.skipped_steps,
            too_short=self.too_short,
            notes=dict(notes or {}),
        )
        checkpoints.write(path, header, self._stored(self._pending))

    def load_checkpoint(self, path: FilePath) -> dict[str, Any]:
        """Go on from a checkpoint, and return its notes. If it is refused, nothing changes."""
        with checkpoints.reading(path) as reader:
            header = reader.header
            if header.model != self._fingerprint:
                raise InputError(
                    "it is a checkpoint of another model",
                    remedy="Resume with the model that training started from",
                )
            if header.optimizer != self._optimizer:
                raise InputError(f"its optimizer is {header.optimizer}, not {self._optimizer}")
            if header.pending and header.accumulate != self._accumulate:
                raise InputError(f"it is in the middle of a step of {header.accumulate} batches")
            reader.check(values := self._stored(header.pending))
            with _uninterrupted():
                reader.read_into(values)
                self.lr, self.batches, self._pending = header.lr, header.batches, header.pending
                self.skipped_steps, self.too_short = header.skipped_steps, header.too_short
        return header.notes

    def _stored(self, pending: int) -> Values:
        return self._state.values | (self._sums.values if self._sums and pending else {})


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the state is consistent again."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
