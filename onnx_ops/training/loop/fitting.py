"""A run of many steps over a data set, which can stop at any moment and resume."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from onnx_ops.data.arrays import Dataset
from onnx_ops.errors import InputError
from onnx_ops.graph.files.atomic import atomic_write
from onnx_ops.training.loop import checkpoints
from onnx_ops.training.loop.trainer import Trainer

_SECONDS_BETWEEN_CHECKPOINTS = 60


@dataclass
class Run:
    """`order` holds each setting that the order of the batches depends on, by its name."""

    trainer: Trainer
    data: Dataset
    seed: int
    batches: int
    checkpoint: Path
    order: dict[str, object]
    losses: list[float] = field(default_factory=list)

    def resume(self) -> None:
        lr = self.trainer.lr
        notes = self.trainer.load_checkpoint(self.checkpoint)
        self.trainer.lr = lr
        for name, value in self.order.items():
            if notes.get(name) != value:
                cause = f"its run had another {name}, so the batches would differ"
                raise InputError(cause, node=str(self.checkpoint))
        self.losses = notes.get("losses", [])

    def protect_checkpoint(self) -> None:
        """A new run may write over the checkpoint of a finished run, and over nothing else."""
        if self.checkpoint.exists():
            with checkpoints.reading(self.checkpoint) as reader:
                if not reader.header.notes.get("finished"):
                    raise InputError(
                        "it holds a run that has not finished",
                        remedy="Go on with --resume, or delete it to start again",
                    )

    def train(self, checkpoint_every: int | None, report: Callable[[float], None]) -> None:
        """Train to the end. However that stops, the checkpoint has all the work done so far."""
        trainer, saved_at = self.trainer, time.monotonic()
        first = trainer.batches
        if not first:  # or a later --resume could pick up the run before this one
            self.checkpoint.unlink(missing_ok=True)
        batches = self.data.shuffled(self.seed, first)
        try:
            while trainer.batches < self.batches:
                self.losses.append(float(f"{trainer.step(next(batches)):.5g}"))
                report(self.losses[-1])
                if (
                    trainer.batches % checkpoint_every == 0
                    if checkpoint_every
                    else time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
                ):
                    self._save()
                    saved_at = time.monotonic()
        finally:
            if trainer.batches > first:
                self._save()

    def _save(self) -> None:
        finished = self.trainer.batches >= self.batches
        notes = self.order | {"losses": self.losses, "finished": finished}
        self.trainer.save_checkpoint(self.checkpoint, notes)


def loss_plotter() -> Callable[[Sequence[float], Path], None]:
    """A function that draws losses to a PNG. Ask before training, as it needs matplotlib."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InputError("a plot needs matplotlib", remedy="Install onnx-ops[plot]") from error

    def plot(losses: Sequence[float], path: Path) -> None:
        values = np.array(losses)
        figure = Figure((7, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="batch", ylabel="loss")
        axes.plot(np.arange(len(values)) + 1, values, linewidth=1)
        finite = values[np.isfinite(values)]
        if finite.size and finite.max() > 20 * finite.min() > 0:
            axes.set_yscale("log")
        axes.grid(alpha=0.3)
        with atomic_write(path) as scratch:
            figure.savefig(scratch, format="png", dpi=120)

    return plot
