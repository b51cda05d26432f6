"""The helpers of `ragged` for NumPy arrays, on which the operators' references are written."""

import itertools

import numpy as np

from onnx_ops.errors import InputError
from onnx_ops.graph.shapes.tensor_info import Array


def _as_index_vector(values: Array, name: str) -> Array:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(
            f"{name} must be a vector of integers, not {array.dtype}{list(array.shape)}"
        )
    return array.astype(np.int64)


def checked_offsets(offsets: Array, rows: int | None = None, name: str = "offsets") -> Array:
    offsets = _as_index_vector(offsets, name)
    if offsets.size == 0 or offsets[0] != 0:
        raise InputError(f"{name} must start at 0")
    if np.any(offsets[1:] < offsets[:-1]):
        raise InputError(f"{name} must never fall")
    if rows is not None and offsets[-1] != rows:
        raise InputError(f"{name} must end at the row count")
    return offsets


def checked_lengths(lengths: Array, limit: int | None = None, name: str = "lengths") -> Array:
    lengths = _as_index_vector(lengths, name)
    if np.any(lengths < 0):
        raise InputError(f"{name} must not be negative")
    if limit is not None and np.any(lengths > limit):
        raise InputError(f"{name} must not be too long for the padded size")
    return lengths


def offsets_of(lengths: Array) -> Array:
    return np.cumsum(np.insert(lengths, 0, 0), dtype=np.int64)


def sequence_ids(offsets: Array) -> Array:
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def positions(offsets: Array) -> Array:
    steps: Array = np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))
    return steps


def spans(offsets: Array) -> list[slice]:
    """The rows of each sequence."""
    return [slice(start, end) for start, end in itertools.pairwise(offsets)]


def pad(rows: Array, offsets: Array, length: int, fill: float = 0) -> Array:
    padded = np.full((len(offsets) - 1, length, *rows.shape[1:]), fill, rows.dtype)
    padded[sequence_ids(offsets), positions(offsets)] = rows
    return padded


def unpad(padded: Array, offsets: Array) -> Array:
    rows: Array = padded[sequence_ids(offsets), positions(offsets)]
    return rows


def segment_sum(rows: Array, offsets: Array) -> Array:
    sums = np.zeros((len(offsets) - 1, *rows.shape[1:]), rows.dtype)
    np.add.at(sums, sequence_ids(offsets), rows)
    return sums
