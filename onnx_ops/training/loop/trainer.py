"""Train a model's weights, and get the same model back."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import onnx
from numpy.typing import ArrayLike

from onnx_ops import runtime
from onnx_ops.autodiff.gradient import collector_paused
from onnx_ops.data.batches import Batch
from onnx_ops.errors import InputError
from onnx_ops.graph.files.models import FilePath
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.training.adapt.lora import LoRA
from onnx_ops.training.adapt.saving import Saver
from onnx_ops.training.arguments import require_count, require_number
from onnx_ops.training.forward_graph import LossLike
from onnx_ops.training.loop import checkpoints
from onnx_ops.training.loop.device import Device
from onnx_ops.training.loop.engine import Engine
from onnx_ops.training.loop.exclusive import ForkSafeLock, uninterrupted
from onnx_ops.training.loop.resuming import Resumption, is_regrouped
from onnx_ops.training.loop.scoring import mean_scores
from onnx_ops.training.optim import optimizers
from onnx_ops.training.optim.schedules import Schedule
from onnx_ops.training.optim.update import OptimizerLike, UpdateConfig
from onnx_ops.training.preparation import Preparation
from onnx_ops.training.weights.given import checked_weights
from onnx_ops.training.weights.parameters import Patterns
from onnx_ops.training.weights.sources import Models, Sources


class NotPicklableError(InputError, TypeError):
    """A Trainer was pickled or copied."""


class Trainer:
    """Trains a model, with its weights and the optimiser's state on the provider's device.

    Calls from several threads take turns, and on the CPU a forked child goes on with its own copy.

    Args:
        model: A path, a `ModelProto` or an `onnx_ir.Model`, or a dict of several by name.
        loss: A name, a `Loss`, or a function of the model's tensors.
        optimizer: A name, an `Optimizer`, or a list of `Transform`s.
        lr: The learning rate.
        clip_norm: The most that the gradients' joint L2 norm may be.
        wrt: Names or glob patterns of the weights to train. By default, all.
        of: The tensor that a built-in loss reads. By default, the first float output.
        schedule: A factor on `lr` for each step.
        update_batch_norm: Whether BatchNorm normalises by each batch, and its statistics follow.
        accumulate: How many calls of `step` make one update.
        provider: "cpu", "cuda" or "webgpu".
        threads: How many the CPU uses. By default, one for each core.
        lora: Adapters to train. The model's own weights then stay frozen, except for `wrt`.
        recompute: Whether the backward pass computes activations again, which saves memory.
        precision: "int8" makes a step's frozen matrix products faster, and approximate.
        tf32: Whether CUDA may multiply float32 with 10 bits of precision. See `session`.

    Attributes:
        lr: May be changed between steps.
        terms: The named terms of the last batch's loss.
        gradient_norm: That of the last update, before clipping.
        batches: The calls of `step` since training began.
        skipped_steps: The updates that were left out for a gradient that was not finite.
        too_short: The CTC samples that had too few frames for their labels.
    """

    def __init__(
        self,
        model: Models | Sources,
        *,
        loss: LossLike,
        optimizer: OptimizerLike = "adamw",
        lr: float = 1e-3,
        clip_norm: float | None = None,
        wrt: Patterns = None,
        of: str | None = None,
        schedule: Schedule | None = None,
        update_batch_norm: bool = False,
        accumulate: int = 1,
        provider: str = "cpu",
        threads: int | None = None,
        lora: LoRA | None = None,
        recompute: bool = False,
        precision: str = "float32",
        tf32: bool | None = None,
    ) -> None:
        self._config = UpdateConfig.of(optimizer, clip_norm, schedule)
        require_number("lr", lr)
        require_count("accumulate", accumulate)
        self.lr = lr
        self.terms: dict[str, float] = {}
        self.batches = self.skipped_steps = self.too_short = 0
        self.gradient_norm = math.nan
        self._accumulate, self._pending = int(accumulate), 0
        self._device, self._lock = Device(runtime.device(provider), threads, tf32), ForkSafeLock()
        arguments = Preparation(loss, of, wrt, update_batch_norm, lora, recompute, precision)
        with collector_paused(), self._device.turn():
            self._sources = model if isinstance(model, Sources) else Sources(model)
            graph, adaptation = arguments.apply(self._sources.imported)
            self._engine = Engine(graph, self._config, self._device)
        self._saver = Saver(self._sources, adaptation)
        self._resumption = Resumption(graph, self._sources.imported, arguments)
        self._lora = None if lora is None else f"rank {lora.rank} and alpha {float(lora.alpha)}"

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._device.turn(), self._lock:
            yield

    def __reduce__(self) -> NoReturn:
        raise NotPicklableError(
            "a Trainer cannot be pickled or copied, as it holds onnxruntime's sessions",
            remedy="Make another one, and hand it `weights()` or a checkpoint",
        )

    @property
    def steps(self) -> int:
        """How many updates were made. The schedule counts these."""
        with self._lock:
            return self._engine.state.steps

    def step(self, batch: Batch) -> float:
        """Learn from `batch`, a dict of arrays, and return its loss before the update.

        With `accumulate=n`, every nth call updates the weights, with the mean of n gradients.
        """
        with self._exclusive():
            require_number("lr", self.lr)
            reports, measured = self._engine.stepper.measure(batch)
            too_short, skipped = int(reports.get("too_short", 0)), False
            with uninterrupted():
                self._engine.updater.accumulate(measured)
                self._pending = (self._pending + 1) % self._accumulate
                if not self._pending:
                    self.gradient_norm = self._engine.updater.apply(self.lr, 1 / self._accumulate)
                    skipped = not math.isfinite(self.gradient_norm)
                self.terms = {
                    n: reports[f"loss/{n}"] for n in self._engine.graph.forward.objective.terms
                }
                self.batches += 1
                self.skipped_steps += skipped
                self.too_short += too_short
            if skipped:
                cause = (
                    f"the gradient is not finite at batch {self.batches}, so the step was skipped"
                )
                warnings.warn(cause, RuntimeWarning, stacklevel=2)
            if too_short and too_short == self.too_short:
                cause = (
                    f"{too_short} of the samples of batch {self.batches} had too few frames for "
                    "their labels, and added nothing to the loss; further ones are only counted"
                )
                warnings.warn(cause, RuntimeWarning, stacklevel=2)
        return reports["loss"]

    def evaluate(self, batches: Batch | Iterable[Batch]) -> dict[str, float]:
        """The mean `loss` over one batch or several, and its terms or its metric. Nothing changes.

        The metric is `error_rate` for ctc, `accuracy` for cross-entropy and bce, and that and
        `perplexity` for causal-lm. There is no dropout, and BatchNorm uses its stored statistics.
        """
        with self._exclusive():
            sums = map(
                self._engine.scorer.run, [batches] if isinstance(batches, Mapping) else batches
            )
            return mean_scores(sums, self._engine.graph.forward.objective)

    def predict(self, batch: Batch) -> dict[str, Any]:
        """The model's outputs for `batch` by name, with the current weights and as in `evaluate`.

        Of several files, those run whose inputs are all in `batch`. Their names are `<key>.<name>`.
        """
        with self._exclusive():
            return self._engine.predict(batch)

    def weights(self) -> dict[str, Array]:
        """A copy of each tensor that training changes, by name."""
        with self._exclusive():
            arrays = self._engine.state.read(
                [f"weight/{name}" for name in self._engine.graph.changing]
            )
            return {key.removeprefix("weight/"): array.copy() for key, array in arrays.items()}

    def set_weights(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Copy `arrays` into the weights of their names. The optimiser's state stays as it is.

        They may be any of those that `weights` returns. If one is refused, nothing changes.
        """
        with self._exclusive():
            checked = checked_weights(arrays, self._engine.graph.changing)
            with uninterrupted():
                self._engine.state.write(checked, checked.__getitem__)

    def to_proto(self, key: str | None = None) -> onnx.ModelProto:
        """The model as `save` writes it. `key` picks one of several."""
        with self._exclusive():
            return self._saver.to_proto(self._engine.values(), key)

    def save(self, path: FilePath) -> None:
        """Write the original model to `path`, with only its weights changed.

        An adapter is merged into a float weight, and gets nodes of its own beside a quantised one.
        For several models, `path` is a folder, and each is written there as `<key>.onnx`.
        """
        with self._exclusive():
            self._saver.save(self._engine.values(), path)

    def save_adapter(self, path: FilePath, base: FilePath | None = None) -> Path:
        """Write the adapters to `path`, as onnxruntime's `.onnx_adapter`, and the model for them.

        That model goes to `base`, by default `<path's stem>.base.onnx`, which is returned. It takes
        any adapter of the same layers, and holds the weights that `wrt` trained beside them.
        """
        with self._exclusive():
            return self._saver.save_adapter(self._engine.values(), path, base)

    def load_adapter(self, path: FilePath) -> None:
        """Set the adapters to those in a file that `save_adapter` wrote."""
        self.set_weights(self._saver.read_adapter(path))

    def save_checkpoint(self, path: FilePath, notes: Mapping[str, Any] | None = None) -> None:
        """Write all that is needed to go on. `notes` are stored as JSON, for the caller."""
        with self._exclusive():
            header = checkpoints.Header(
                model=self._sources.fingerprint,
                optimizer=optimizers.identity(self._config.optimizer),
                lr=float(self.lr),
                accumulate=self._accumulate,
                batches=self.batches,
                pending=self._pending,
                skipped_steps=self.skipped_steps,
                too_short=self.too_short,
                notes=dict(notes or {}),
            )
            arrays = self._engine.state.read(self._engine.state.layout(self._pending > 0))
            checkpoints.write(
                path, header, arrays, regrouped=is_regrouped(self._engine.graph), lora=self._lora
            )

    def load_checkpoint(self, path: FilePath) -> dict[str, Any]:
        """Go on from a checkpoint, and return its notes. If it is refused, nothing changes."""
        with self._exclusive(), checkpoints.reading(path) as reader:
            header, optimizer = reader.header, optimizers.identity(self._config.optimizer)
            if header.model != self._sources.fingerprint:
                raise InputError(
                    "it is a checkpoint of another model",
                    remedy="Resume with the model that training started from",
                )
            if header.optimizer != optimizer:
                raise InputError(f"its optimizer is {header.optimizer}, not {optimizer}")
            if header.pending and header.accumulate != self._accumulate:
                raise InputError(f"it is in the middle of a step of {header.accumulate} batches")
            if reader.lora != self._lora:
                theirs, ours = (
                    f"LoRA of {x}" if x else "no LoRA" for x in (reader.lora, self._lora)
                )
                raise InputError(f"it has {theirs}, and the Trainer has {ours}")
            engine = self._engine
            if (graph := self._resumption.graph_for(reader)) is not engine.graph:
                engine = Engine(graph, self._config, self._device)
            reader.check(layout := engine.state.layout(header.pending > 0))
            if graph is not self._resumption.graph:
                self._resumption.warn(graph)
            with uninterrupted():
                self._engine = engine
                engine.state.sums.clear()
                engine.state.write(layout, reader.tensor)
                self.lr, self.batches, self._pending = header.lr, header.batches, header.pending
                self.skipped_steps, self.too_short = header.skipped_steps, header.too_short
        return header.notes
