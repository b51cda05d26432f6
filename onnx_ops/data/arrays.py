"""Samples from an .npz file, in batches whose order depends only on a seed."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnx_ops.data.batches import BatchFormat
from onnx_ops.errors import InputError
from onnx_ops.graph.files.arrays import read_npz
from onnx_ops.graph.files.models import FilePath
from onnx_ops.graph.shapes.symbols import BATCH_NAME
from onnx_ops.graph.shapes.tensor_info import Array

_DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Dataset:
    """`axes` gives the axis of the samples in each array. Other arrays go whole into each batch.

    `fixed` says that the model takes only batches of just `batch_size`.
    """

    arrays: dict[str, Array]
    axes: dict[str, int]
    rows: Array
    batch_size: int
    fixed: bool

    @staticmethod
    def read(path: FilePath, wanted: BatchFormat, batch_size: int | None) -> Dataset:
        inputs = wanted.inputs
        axes = {str(x.name): _sample_axis(x) for x in inputs if x.shape is None or len(x.shape)}
        freed = [_any_batch_size(x, axes.get(str(x.name))) for x in inputs]
        arrays = replace(wanted, inputs=freed).conformed(read_npz(path), str(path))
        axes = {name: axis for name, axis in axes.items() if name in arrays and arrays[name].ndim}
        counts = {name: arrays[name].shape[axis] for name, axis in axes.items()}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
            raise InputError(f"the numbers of samples differ: {listed}", node=str(path))
        if not any(counts.values()):
            raise InputError("it has no samples", node=str(path))
        sizes = (x.shape[axes[x.name]] for x in inputs if x.name in axes and x.shape is not None)
        fixed = next((size for size in sizes if isinstance(size, int)), None)
        if fixed is not None and batch_size not in (None, fixed):
            raise InputError(f"the model takes only batches of {fixed}, not {batch_size}")
        rows = np.arange(max(counts.values()))
        size = fixed or batch_size or _DEFAULT_BATCH_SIZE
        return Dataset(arrays, axes, rows, size, fixed is not None)

    @property
    def batches_per_epoch(self) -> int:
        whole, rest = divmod(len(self.rows), self.batch_size)
        return whole + (rest > 0 and not self.fixed)

    def split(self, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
        """The samples to train on, and the `fraction` of them that is held out."""
        rows = np.random.default_rng(seed).permutation(self.rows)
        held = max(round(fraction * len(rows)), self.batch_size if self.fixed else 1)
        return replace(self, rows=rows[held:]), replace(self, rows=np.sort(rows[:held]))

    def in_order(self, first: int = 0) -> Iterator[dict[str, Array]]:
        for index in range(first, self.batches_per_epoch):
            rows = self.rows[index * self.batch_size :][: self.batch_size]
            yield self.arrays | {n: self.arrays[n].take(rows, a) for n, a in self.axes.items()}

    def shuffled(self, seed: int, done: int) -> Iterator[dict[str, Array]]:
        """Batches without end, leaving out the first `done`."""
        first_epoch, first = divmod(done, self.batches_per_epoch)
        for epoch in itertools.count(first_epoch):
            rows = np.random.default_rng([seed, epoch + 1]).permutation(self.rows)
            yield from replace(self, rows=rows).in_order(first if epoch == first_epoch else 0)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.arrays):
            digest.update(self.arrays[name].data)
        return digest.hexdigest()


def _sample_axis(value: ir.Value) -> int:
    names = map(str, value.shape or ())
    return next((axis for axis, name in enumerate(names) if BATCH_NAME.search(name)), 0)


def _any_batch_size(value: ir.Value, axis: int | None) -> ir.Value:
    if axis is None or value.shape is None:
        return value
    shape = ir.Shape([*value.shape[:axis], "samples", *value.shape[axis + 1 :]])
    return ir.Value(name=value.name, type=value.type, shape=shape, const_value=value.const_value)
