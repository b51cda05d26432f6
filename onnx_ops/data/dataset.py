"""Samples of any format in batches, whose order depends only on a seed and the epoch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnx_ops.graph.shapes.tensor_info import Array

Arrays = dict[str, Array]

# Samples are sorted by size within pools of this many batches, which leaves the order random.
_POOL_BATCHES = 32
# Size often goes with the class, so sorting must save enough to be worth less varied batches.
_PADDING_WORTH_SORTING = 1.4


@dataclass(frozen=True, eq=False)
class Samples:
    """Samples that can be read in any order.

    Attributes:
        count: How many there are.
        read: Makes one batch of the samples at some indices, padded to a given size.
        digest: Differs if any batch could.
        sizes: Each sample's size along the padded axis, if there is one.
        groups: Samples of one number are variants of each other, and are held out together.
        classes: Each sample's class, if it has one. Each class is held out in proportion.
        are_apart: Whether a batch of some samples is the same part of a batch of more.
        cut: If they are not, it makes a shard of a whole batch, for some of its samples.
    """

    count: int
    read: Callable[[Array, int], Arrays]
    digest: str
    sizes: Array | None = None
    groups: Array | None = None
    classes: Array | None = None
    are_apart: bool = True
    cut: Callable[[Arrays, slice], Arrays] | None = None


@dataclass(frozen=True, eq=False)
class Dataset:
    """The `rows` of `samples`, in batches. With `whole_batches`, a partial one is left out."""

    samples: Samples
    rows: Array
    batch_size: int
    whole_batches: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def batches_per_epoch(self) -> int:
        whole, rest = divmod(len(self), self.batch_size)
        return whole + (rest > 0 and not self.whole_batches)

    @property
    def samples_per_epoch(self) -> int:
        return min(len(self), self.batches_per_epoch * self.batch_size)

    @property
    def can_be_split(self) -> bool:
        """Whether several ranks can each take a share of one batch."""
        is_fixed = self.whole_batches or self.batch_size == 1
        return not is_fixed and (self.samples.are_apart or self.samples.cut is not None)

    def batch(self, rows: Array, share: slice = slice(None)) -> Arrays:
        """The samples `rows[share]`, padded as all of `rows` would be."""
        sizes = self.samples.sizes
        if self.samples.cut is not None and share != slice(None):
            return self.samples.cut(self.batch(rows), share)
        return self.samples.read(rows[share], 0 if sizes is None else int(sizes[rows].max()))

    def order(self, seed: int | None = None, epoch: int = 0) -> list[Array]:
        """The rows of each batch of an epoch. Without a seed, they are in the order for scoring."""
        sizes = self.samples.sizes
        if seed is None:
            rows = self.rows[: self.samples_per_epoch]
            return self._cut(rows if sizes is None else _by_size(rows, sizes))
        rng = np.random.default_rng([seed, epoch + 1])
        rows = rng.permutation(self.rows)[: self.samples_per_epoch]
        if sizes is None or not self._is_worth_sorting(sizes[self.rows]):
            return self._cut(rows)
        pool = _POOL_BATCHES * self.batch_size
        pools = [_by_size(rows[start : start + pool], sizes) for start in range(0, len(rows), pool)]
        batches = self._cut(np.concatenate(pools))
        return [batches[index] for index in rng.permutation(len(batches))]

    def _cut(self, rows: Array) -> list[Array]:
        return [rows[i : i + self.batch_size] for i in range(0, len(rows), self.batch_size)]

    def _is_worth_sorting(self, sizes: Array) -> bool:
        typical_largest = np.quantile(sizes, self.batch_size / (self.batch_size + 1))
        return bool(typical_largest > _PADDING_WORTH_SORTING * sizes.mean())

    def endless_order(self, seed: int, done: int = 0) -> Iterator[Array]:
        """The rows of each batch, epoch after epoch, leaving out the first `done` batches."""
        first_epoch, first = divmod(done, self.batches_per_epoch)
        for epoch in itertools.count(first_epoch):
            yield from self.order(seed, epoch)[first if epoch == first_epoch else 0 :]

    def in_order(self) -> Iterator[Arrays]:
        """Each batch once, for scoring."""
        return map(self.batch, self.order())

    def shuffled(self, seed: int = 0, done: int = 0) -> Iterator[Arrays]:
        """Batches without end, for training, leaving out the first `done`."""
        return map(self.batch, self.endless_order(seed, done))

    def split(self, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
        """The samples to train on, and the `fraction` of them that is held out."""
        rows = np.random.default_rng(seed).permutation(self.rows)
        count = max(round(fraction * len(rows)), self.batch_size if self.whole_batches else 1)
        if (classes := self.samples.classes) is not None:
            rows = _in_proportion(rows, classes[rows])
        is_held = np.arange(len(rows)) < count
        if (groups := self.samples.groups) is not None:
            _, firsts, sizes = np.unique(groups[rows], return_index=True, return_counts=True)
            met = np.argsort(firsts)
            taken = met[np.cumsum(sizes[met]) - sizes[met] < count]
            is_held = np.isin(groups[rows], groups[rows[firsts[taken]]])
        return replace(self, rows=rows[~is_held]), replace(self, rows=np.sort(rows[is_held]))


def _by_size(rows: Array, sizes: Array) -> Array:
    return rows[np.argsort(sizes[rows], kind="stable")]


def _in_proportion(rows: Array, classes: Array) -> Array:
    """`rows` so that any first few have the classes in proportion, and leave one of each."""
    by_class, counts = np.argsort(classes, kind="stable"), np.bincount(classes)
    ranks = np.empty(len(rows))
    ranks[by_class] = np.arange(len(rows)) - (np.cumsum(counts) - counts)[classes[by_class]]
    shares = np.where(ranks + 1 == counts[classes], 1, (ranks + 0.5) / counts[classes])
    return rows[np.argsort(shares, kind="stable")]
