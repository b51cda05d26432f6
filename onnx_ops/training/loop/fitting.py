"""A run of many steps over a data set, which can stop at any moment and resume."""

import errno
import time
import warnings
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
    """`order` holds each setting that the order of the batches depends on, by its name.

    `saved_batches` is how many batches the checkpoint holds.
    """

    trainer: Trainer
    data: Dataset
    seed: int
    batches: int
    checkpoint: Path
    order: dict[str, object]
    losses: list[float] = field(default_factory=list)
    saved_batches: int = 0
    _has_warned: bool = False

    def resume(self) -> None:
        lr = self.trainer.lr
        notes = self.trainer.load_checkpoint(self.checkpoint)
        self.trainer.lr = lr
        for name, value in self.order.items():
            if notes.get(name) != value:
                cause = f"its run had another {name}, so the batches would differ"
                raise InputError(cause, node=str(self.checkpoint))
        self.losses, self.saved_batches = notes.get("losses", []), self.trainer.batches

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
        """Train to the end, after which `finish` is due. A run that stops early is checkpointed."""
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
        except BaseException:
            if trainer.batches > first:
                self._save()
            raise

    def finish(self, output: Path | None) -> None:
        """Write the model, if there is an `output`, and only then the larger checkpoint."""
        try:
            if output is not None:
                self._write_model(output)
        except BaseException:
            self._save()
            raise
        self._save(finished=True)

    def _write_model(self, output: Path) -> None:
        try:
            self.trainer.save(output)
        except InputError as error:
            is_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if not is_full or not _can_make_room(self.checkpoint, output):
                raise
            self.checkpoint.unlink()  # `finish` writes it again, if it then fits
            self.saved_batches = 0
            self.trainer.save(output)

    def _save(self, finished: bool = False) -> None:
        """A checkpoint is a precaution, so one that cannot be written does not end the run."""
        notes = self.order | {"losses": self.losses, "finished": finished}
        try:
            self.trainer.save_checkpoint(self.checkpoint, notes)
        except InputError as error:
            if not self._has_warned:
                warnings.warn(f"the checkpoint was not saved: {error}", stacklevel=2)
            self._has_warned = True
        else:
            self.saved_batches, self._has_warned = self.trainer.batches, False


def _can_make_room(checkpoint: Path, output: Path) -> bool:
    return checkpoint.is_file() and checkpoint.stat().st_dev == output.parent.stat().st_dev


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
