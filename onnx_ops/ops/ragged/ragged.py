"""Index arithmetic on ragged batches, as graph nodes. `ragged_numpy` has the same for arrays.

A ragged batch is `rows[N, ...]` with int64 `offsets[B + 1]`. Nothing here loops, and the cost of
everything follows N + B. Offsets and lengths are trusted, so pass users' through `checked_*` first.
"""

import itertools

import numpy as np

from onnx_ops.errors import GraphError
from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.control import cond
from onnx_ops.graph.helpers import (
    arange,
    assume_shape,
    count_of,
    fails_if,
    full,
    reshape_like,
    sum_maybe_empty,
)
from onnx_ops.graph.nodes import Size, Tensor, as_tensor
from onnx_ops.graph.shapes.symbols import Symbol

_NEUTRAL = {"add": 0, "max": -np.inf}
_GROUPS = 8
# What reducing by blocks costs, in units of what ScatterElements takes for one element.
_COST_OF_ROW, _COST_OF_SEQUENCE, _COST_OF_SETUP = 2, 25, 10_000


def _as_index_vector(values: Tensor, name: str) -> Tensor:
    if values.rank != 1 or values.dtype.kind not in "iu":
        raise GraphError(f"{name} must be a vector of integers, not {values}")
    return values.astype(np.int64)


def checked_offsets(offsets: Tensor, rows: Size | None = None, name: str = "offsets") -> Tensor:
    """`offsets` as int64. The run stops unless they start at 0, never fall and end at `rows`."""
    offsets = _as_index_vector(offsets, name)
    starts_at_zero = sum_maybe_empty(op.Equal(offsets[:1], 0).astype(np.int64))  # 0 if none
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


def pick(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, by the faster kernel where each row is a single number."""
    if rows.rank > 1:
        return rows[index]
    if index.rank == 1:
        return op.GatherElements(rows, index)
    return reshape_like(op.GatherElements(rows, index.reshape(op.Size(index))), index)


def segment_sum(rows: Tensor, offsets: Tensor) -> Tensor:
    """`[B, ...]`: the sum of each sequence's rows, and 0 for an empty one."""
    return _reduce(rows, None, offsets, "add")


def gather_sum(rows: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
    """`segment_sum(rows[index], offsets)`, without a copy of the rows."""
    return _reduce(rows, index, offsets, "add")


def segment_max(rows: Tensor, offsets: Tensor) -> Tensor:
    """`[B, ...]`: each sequence's maximum, and -inf for an empty one. A NaN may be passed over."""
    return _reduce(rows, None, offsets, "max")


def _reduce(rows: Tensor, index: Tensor | None, offsets: Tensor, reduction: str) -> Tensor:
    shape = vector(offsets.size(0) - 1, *rows.sizes()[1:])
    width = count_of(rows.sizes()[1:])

    def by_element() -> Tensor:
        neutral = full(shape, _NEUTRAL[reduction], rows.dtype)
        picked = rows if index is None else pick(rows, index)
        return _scatter(neutral, sequence_ids(offsets), picked, reduction)

    def by_block() -> Tensor:
        flat = rows.reshape(rows.size(0), width)
        return _reduce_blocks(flat, index, offsets, reduction).reshape(shape)

    if not rows.is_float or (isinstance(width, int) and width <= _COST_OF_ROW):
        return by_element()
    saving = offsets[-1] * (width - _COST_OF_ROW) - offsets.size(0) * _COST_OF_SEQUENCE
    (result,) = cond(saving > _COST_OF_SETUP, by_block, by_element)
    return assume_shape(result, (Symbol(), *rows.shape[1:]))


def _scatter(totals: Tensor, owners: Tensor, rows: Tensor, reduction: str) -> Tensor:
    index = op.Expand(column(owners, rows), op.Shape(rows)) if rows.rank > 1 else owners
    return op.ScatterElements(totals, index, rows, reduction=reduction)


def _reduce_blocks(rows: Tensor, index: Tensor | None, offsets: Tensor, reduction: str) -> Tensor:
    """Reduce `rows[N, D]` with whole-row kernels, some 30 times as fast as ScatterElements.

    Sequences are cut into pieces of bounded length, and the pieces are sorted into groups of like
    length. Padding each group to its longest piece then adds at most about N rows in all.
    """
    lengths = lengths_of(offsets)
    limit = (offsets[-1] // lengths.size(0) + 1) * _GROUPS
    piece_counts = (lengths + limit - 1) // limit
    piece_offsets = offsets_of(piece_counts)
    owners, ranks = sequence_ids(piece_offsets), positions(piece_offsets)
    starts = pick(offsets, owners) + ranks * limit
    sizes = op.Min(pick(offsets, owners + 1) - starts, limit)

    count = sizes.size(0)
    sizes, order = op.TopK.all(sizes, vector(count))
    starts = pick(starts, order)
    bounds = [count * group // _GROUPS for group in range(_GROUPS + 1)]
    groups = [
        _reduce_pieces(rows, index, starts[first:last], sizes[first:last], reduction)
        for first, last in itertools.pairwise(bounds)
    ]
    neutral = full([1, rows.size(1)], _NEUTRAL[reduction], rows.dtype)
    results = op.Concat(*groups, neutral, axis=0)

    places = op.ScatterElements(order, order, arange(count))
    totals = results[pick(vector(places, -1), op.Where(lengths > 0, piece_offsets[:-1], -1))]
    further = ranks > 0
    return _scatter(
        totals, op.Compress(owners, further), results[op.Compress(places, further)], reduction
    )


def _reduce_pieces(
    rows: Tensor, index: Tensor | None, starts: Tensor, sizes: Tensor, reduction: str
) -> Tensor:
    """One row for each piece. A piece is padded in front, with copies of its own first row."""
    length = vector(1, sizes[:1]).max()
    steps = (sizes - length)[:, None] + arange(length)
    sources = starts[:, None] + op.Max(steps, 0)
    block = rows[sources if index is None else pick(index, sources)]
    if reduction == "max":
        return block.max(1)
    # The copies vanish in the rounding. A weight of exactly 0 would turn an infinity into NaN.
    weights = op.Max((steps >= 0).astype(rows.dtype), 1e-30)
    return (weights.unsqueeze(1) @ block).squeeze(1)
