"""What the readers share: checked samples on disk, a list of the bad ones, and padding."""

import hashlib
import json
import tempfile
import threading
import warnings
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from onnx_ops.data.dataset import Arrays, Samples
from onnx_ops.errors import InputError
from onnx_ops.graph.shapes.tensor_info import Array

Record = dict[str, Any]
# Makes a batch of some records, padded to a size.
Collate = Callable[[Sequence[Record], int], Arrays]

_PROBLEMS_SHOWN = 20


class Records:
    """The samples of the file or folder `source`, as a reader finds them.

    Each is a little JSON in a nameless temporary file, so memory holds only a few numbers for it.
    With `skip_bad`, samples that cannot be used give a warning, and not an error.
    """

    def __init__(self, source: Path, skip_bad: bool = False) -> None:
        self.source, self._skip_bad = source, skip_bad
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends, self._sizes, self._groups = array("q", [0]), array("q"), array("q")
        self._digest = hashlib.sha256()
        self._problems: list[str] = []
        self._bad = self._group = 0

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: int) -> Record:
        with self._lock:
            self._file.seek(self._ends[index])
            encoded = self._file.read(self._ends[index + 1] - self._ends[index])
        record: Record = json.loads(encoded)
        return record

    @contextmanager
    def entry(self, place: str) -> Iterator[None]:
        """Read one row or file. An error is noted with its `place`, and reading goes on."""
        self._group += 1
        try:
            yield
        except InputError as error:
            self.refuse(place, str(error))

    def refuse(self, place: str, cause: str) -> None:
        self._bad += 1
        if self._bad <= _PROBLEMS_SHOWN:
            self._problems.append(cause if place in cause else f"{place}: {cause}")

    def add(self, record: Record, size: int = 0, file: Path | None = None) -> None:
        """`file` becomes the record's `path`. The digest has its content, wherever it lies."""
        self._digest.update(json.dumps(record).encode())
        if file is not None:
            with file.open("rb") as opened:
                self._digest.update(hashlib.file_digest(opened, "sha256").digest())
            record = record | {"path": str(file.absolute())}
        self._ends.append(self._ends[-1] + self._file.write(json.dumps(record).encode()))
        self._sizes.append(size)
        self._groups.append(self._group)

    def check(self) -> None:
        """Report all bad samples at once, when reading has ended."""
        more = [f"... and {self._bad - _PROBLEMS_SHOWN} more"] * (self._bad > _PROBLEMS_SHOWN)
        listed = "\n".join(self._problems + more)
        if self._bad and not len(self):
            raise InputError(listed)
        if self._bad and not self._skip_bad:
            raise InputError(f"{listed}\nCorrect these, or leave them out with --skip-bad")
        if self._bad:
            warnings.warn(f"left out {self._bad} of {self.source}:\n{listed}", stacklevel=2)
        if not len(self):
            raise InputError("it has no samples", node=str(self.source))

    def samples(self, collate: Collate, settings: object, classes: Array | None = None) -> Samples:
        """`settings` stands in the digest for whatever else decides what `collate` makes."""
        sizes, groups = np.array(self._sizes), np.array(self._groups)
        return Samples(
            len(self),
            lambda rows, size: collate([self[row] for row in rows], size),
            hashlib.sha256(self._digest.digest() + ascii(settings).encode()).hexdigest(),
            sizes if sizes.any() else None,
            groups if (groups[1:] == groups[:-1]).any() else None,
            classes,
        )


def padded(rows: Sequence[Sequence[int]], filler: int, size: int = 0) -> Array:
    """`rows` as one matrix, filled on the right to `size` or to the longest."""
    matrix = np.full((len(rows), max([size, *map(len, rows)])), filler, np.int64)
    for target, row in zip(matrix, rows, strict=True):
        target[: len(row)] = row
    return matrix


def ctc_labels(rows: Sequence[Sequence[int]]) -> Arrays:
    lengths = np.array([len(row) for row in rows], np.int64)
    return {"labels": padded(rows, 0, 1), "label_lengths": lengths}


def spelt_out(characters: Sequence[str]) -> str:
    """Characters for a message, so that those which look alike or like nothing can be found."""
    listed = ", ".join(f"{x!r} (U+{ord(x[0]):04X})" for x in characters[:10])
    return listed + (f" and {len(characters) - 10} more" if len(characters) > 10 else "")
