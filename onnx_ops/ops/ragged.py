"""Index arithmetic on ragged batches, as graph nodes. `ragged_numpy` has the same for arrays.

A ragged batch is `rows[N, ...]` with int64 `offsets[B + 1]`. Nothing here loops, and the cost of
everything follows N + B. Offsets and lengths are trusted, so pass users' through `checked_*` first.
"""

import numpy as np

from onnx_ops.errors import GraphError
from onnx_ops.graph.builder import Size, Tensor, as_tensor, op, vector
from onnx_ops.graph.idioms import arange, assume_shape, fails_if, full


def _as_index_vector(values: Tensor, name: str) -> Tensor:
    if values.rank != 1 or values.dtype.kind not in "iu":
        raise GraphError(f"{name} must be a vector of integers, not {values}")
    return values.astype(np.int64)


def checked_offsets(offsets: Tensor, rows: Size | None = None, name: str = "offsets") -> Tensor:
    """`offsets` as int64. The run stops unless they start at 0, never fall and end at `rows`."""
    offsets = _as_index_vector(offsets, name)
    starts_at_zero = op.Equal(offsets[:1], 0).astype(np.int64).sum()  # 0 if there is no offset
    zero = fails_if(starts_at_zero < 1, f"{name} must start at 0")
    zero += fails_if(offsets[1:] < offsets[:-1], f"{name} must never fall")
    if rows is not None:
        zero += fails_if(~op.Equal(offsets[-1:], rows), f"{name} must end at the row count")
    return offsets + zero


def checked_lengths(lengths: Tensor, limit: Size | None = None, name: str = "lengths") -> Tensor:
    """`lengths` as int64. The run stops if one is negative or above `limit`."""
    lengths = _as_index_vector(lengths, name)
    zero = fails_if(lengths < 0, f"{name} must not be negative")
    if limit is not None:
        zero += fails_if(lengths > limit, f"{name} must not be too long for the padded size")
    return lengths + zero


def lengths_of(offsets: Tensor) -> Tensor:
    return offsets[1:] - offsets[:-1]


def offsets_of(lengths: Tensor) -> Tensor:
    return op.CumSum(vector(0, lengths), 0)


def longest(lengths: Tensor) -> Tensor:
    """The greatest length, 0-D. It is 0 for a batch without sequences."""
    return vector(0, lengths).max()


def _running_total(steps: Tensor, offsets: Tensor, slope: int) -> Tensor:
    """One value a row, which gains `slope` at each row and `steps[b]` where sequence b starts."""
    # One spare place, because empty sequences at the end start past the last row.
    base = full([offsets[-1] + 1], slope, np.int64)
    return op.CumSum(op.ScatterElements(base, offsets[:-1], steps, reduction="add"), 0)[:-1]


def repeat(values: Tensor, offsets: Tensor) -> Tensor:
    """For each row, the integer `values[b]` of its sequence b."""
    return _running_total(lengths_of(vector(0, values)), offsets, slope=0)


def ranges(starts: Tensor, offsets: Tensor) -> Tensor:
    """`starts[b], starts[b] + 1, ...` for the rows of each sequence b."""
    return _running_total(lengths_of(vector(0, starts - offsets[:-1] - 1)), offsets, slope=1)


def sequence_ids(offsets: Tensor) -> Tensor:
    """For each row, the index of its sequence."""
    return repeat(arange(offsets.size(0) - 1), offsets)


def positions(offsets: Tensor) -> Tensor:
    """For each row, its index within its sequence."""
    return ranges(full([offsets.size(0) - 1], 0, np.int64), offsets)


def column(values: Tensor, like: Tensor) -> Tensor:
    """A vector of one value a row, shaped to broadcast against `like`."""
    return values.unsqueeze(*range(1, like.rank))


def take(rows: Tensor, index: Tensor, fill: Tensor | float = 0) -> Tensor:
    """`rows[index]`, where the index -1 gives a row of `fill`."""
    filler = op.Expand(as_tensor(fill, rows.dtype), vector(1, *rows.sizes()[1:]))
    return op.Concat(rows, filler, axis=0)[index]


def pad(rows: Tensor, offsets: Tensor, length: Size, fill: Tensor | float = 0) -> Tensor:
    """`[B, length, ...]`: each sequence, followed by `fill`."""
    index = offsets[:-1, None] + arange(length)
    return take(rows, op.Where(index < offsets[1:, None], index, -1), fill)


def unpad(padded: Tensor, offsets: Tensor) -> Tensor:
    """The inverse of `pad`."""
    batch, length, *row_shape = padded.sizes()
    return padded.reshape(batch * length, *row_shape)[ranges(arange(batch) * length, offsets)]


def segment_sum(rows: Tensor, offsets: Tensor) -> Tensor:
    """`[B, ...]`: the sum of each sequence's rows, and 0 for an empty one."""
    zeros = full([offsets.size(0) - 1, *rows.sizes()[1:]], 0, rows.dtype)
    index = op.Expand(column(sequence_ids(offsets), rows), op.Shape(rows))
    return assume_shape(op.ScatterElements(zeros, index, rows, reduction="add"), zeros.shape)


def gather_sum(rows: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    """`segment_sum(rows[index], offsets)`."""
    return segment_sum(rows[index], offsets)
