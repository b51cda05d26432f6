"""CTC's loss and gradient as standard nodes: from logits to the folded recursion, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnx_ops.graph import Size, Tensor, arange, as_tensor, cond, op, vector
from onnx_ops.graph.control import Results, as_list
from onnx_ops.graph.helpers import assume_shape, full, sum_maybe_empty
from onnx_ops.graph.scopes import has_float64
from onnx_ops.ops.ctc.warpctc_linear import BLOCK, Attempt, scaled_by_column, scaled_by_state
from onnx_ops.ops.ctc.warpctc_recursion import LOG_ZERO, in_log_domain, previous_rows
from onnx_ops.ops.log_softmax import log_softmax_nodes
from onnx_ops.ops.ragged import ragged

# Past this many frames in a column, one scale for all of its rows is unlikely to suffice.
_SHORT = 1024
# Up to here, a MatMul sums posteriors by class faster than ScatterElements does.
_FEW_CLASSES = 128


@dataclass(frozen=True)
class _Fold:
    """A batch in the layout of `warpctc_recursion`, with `half` frames in each column."""

    half: Tensor
    frames: Tensor  # [half, 2B + 1]: rows of the logits as [T * B, C]; -1 pads, and fills the last
    classes: Tensor  # [rows, 2B]: labels, and the blank in dummy and padding rows
    is_label: Tensor  # [rows, 2B]
    skips: Tensor  # [rows, 2B]: whether the label differs from the one before
    start: Tensor  # [rows, 2B]: true at the first blank
    columns: Tensor  # [T, B]: the column that holds each frame
    places: Tensor  # [T, B]: each frame's place among [2B * half]

    def unfold(self, by_column: Tensor) -> Tensor:
        """`[T, B, width]` from `[2B, half, width]`."""
        count, half, width = by_column.sizes()
        return by_column.reshape(count * half, width)[self.places]

    def table(self, values: Tensor, padding: float) -> Tensor:
        """`[half, 2B + 1, width]` from `[T, B, width]`."""
        steps, batch, width = values.sizes()
        return ragged.take(values.reshape(steps * batch, width), self.frames, padding)


def _sum_type() -> type[np.floating[Any]]:
    return np.float64 if has_float64.get() else np.float32


def _mirrored(rows: Tensor) -> Tensor:
    return op.Concat(rows, rows[::-1], axis=1)


def _fold(classes: Tensor, label_lengths: Tensor, frames: Tensor, steps: Size, blank: int) -> _Fold:
    batch = frames.size(0)
    half = op.Max(op.Div(ragged.longest(frames) + (2 * BLOCK - 1), 2 * BLOCK), 1) * BLOCK
    sequences, inward = arange(batch), arange(half)[:, None]
    halves = [
        op.Where(t < frames, t * batch + sequences, -1) for t in (inward, 2 * half - 1 - inward)
    ]
    time = arange(steps)[:, None]
    columns = (time >= half).astype(np.int64) * batch + sequences
    places = columns * half + op.Max(op.Min(time, 2 * half - 1 - time), 0)

    classes, row = _mirrored(classes), arange(classes.size(0))[:, None]
    first_rows = op.Concat(full([batch], 1, np.int64), row.size(0) - 1 - label_lengths, axis=0)
    is_label, skips = ~op.Equal(classes, blank), ~op.Equal(classes, classes[previous_rows(classes)])
    start = op.Equal(row, first_rows)
    table_rows = op.Concat(*halves, full([half, 1], -1, np.int64), axis=1)
    return _Fold(half, table_rows, classes, is_label, skips, start, columns, places)


def ctc(
    logits: Tensor, labels: Tensor, frames: Tensor, label_lengths: Tensor, blank: int
) -> tuple[Tensor, Tensor]:
    """`loss[B, 1]` and `warpctcgrad[T, B, C]`. `labels[B, L]` has the blank as its padding."""
    steps, batch = logits.size(0), logits.size(1)
    is_label = ~op.Equal(labels, blank)
    is_repeat = op.Equal(labels[:, 1:], labels[:, :-1]) & is_label[:, 1:]
    repeats = sum_maybe_empty(is_repeat.astype(np.int64), 1)
    # A sequence with too few frames becomes an empty one, whose loss and gradient are 0.
    fits = (label_lengths + repeats <= frames).astype(np.int64)
    frames, label_lengths = frames * fits, label_lengths * fits
    dummy = full([1, batch], blank, np.int64)
    used = labels[:, : ragged.longest(label_lengths)].transpose(1, 0)
    classes = op.Concat(dummy, (used - blank) * fits + blank, dummy, axis=0)
    fold = _fold(classes, label_lengths, frames, steps, blank)

    def nothing() -> list[Tensor]:
        return [full([batch], 0, _sum_type()), full(op.Shape(logits), 0, logits.dtype)]

    loss, gradient = cond(
        ragged.longest(frames) > 0,
        lambda: _loss_and_gradient(logits, classes, frames, fold, blank),
        nothing,
    )
    loss = loss.astype(logits.dtype).unsqueeze(1)
    return assume_shape(loss, (logits.shape[1], 1)), assume_shape(gradient, logits.shape)


def _loss_and_gradient(
    logits: Tensor, classes: Tensor, frames: Tensor, fold: _Fold, blank: int
) -> list[Tensor]:
    """With many classes, the passes over `[T, B, C]` are the whole cost. There are two here."""
    steps, batch, class_count = logits.sizes()

    def choose(if_few: Callable[[], Results], if_many: Callable[[], Results]) -> list[Tensor]:
        if isinstance(class_count, int):
            return as_list(if_few() if class_count <= _FEW_CLASSES else if_many())
        return cond(class_count <= _FEW_CLASSES, if_few, if_many)

    def table_of(values: Tensor, padding: float) -> list[Tensor]:
        """A table of the classes that matter, where it has each row's class, and the blank."""

        def narrowed() -> list[Tensor]:
            wanted = op.Expand(classes.transpose(1, 0), vector(steps, 1, 1))
            slots = _mirrored(op.Expand(arange(classes.size(0))[:, None], op.Shape(classes)))
            return [
                fold.table(op.GatherElements(values, wanted, axis=2), padding),
                slots,
                as_tensor(0),
            ]

        return choose(
            lambda: [fold.table(values, padding), fold.classes, as_tensor(blank)], narrowed
        )

    probabilities = op.Softmax(logits, axis=2)
    table, slots, blank_slot = table_of(probabilities, 1)
    loss, posteriors = _align(
        fold, table, slots, blank_slot, lambda: table_of(log_softmax_nodes(logits, 2), 0)[0]
    )
    is_live = arange(steps)[:, None] < op.Where(op.Equal(loss, np.inf), 0, frames)

    def no_updates() -> list[Tensor]:
        return [full([steps, batch, 0], 0, dtype) for dtype in (np.int64, logits.dtype)]

    def updates() -> list[Tensor]:
        # The first row is a dummy of the blank's class, and takes the blank's posterior.
        of_labels = fold.unfold(posteriors)[:, :, 1:]
        targets = fold.classes.transpose(1, 0)[fold.columns]
        return [targets, op.Concat(of_labels.sum(2, keepdims=True) - 1, -of_labels, axis=2)]

    # Outside of any branch, so that onnxruntime can update the softmax in place.
    scattered = op.ScatterElements(
        probabilities, *choose(no_updates, updates), axis=2, reduction="add"
    )

    def by_product() -> Tensor:
        one_hot = op.Equal(arange(class_count)[:, None], arange(class_count)).astype(logits.dtype)
        # What a label's posterior takes from its own class, it gives back to the blank.
        by_class = posteriors @ (one_hot - one_hot[blank])[fold.classes.transpose(1, 0)]
        gradient = scattered - fold.unfold(by_class) - op.Expand(one_hot[blank], vector(batch, 1))
        rows = op.Where(is_live, arange(steps * batch).reshape(steps, batch), -1)
        return ragged.take(gradient.reshape(steps * batch, class_count), rows)

    def masked() -> list[Tensor]:
        # Where is several times slower than Mul, but only Where clears a NaN in the padding.
        return cond(
            op.IsNaN(scattered[:, :, blank].sum()),
            lambda: op.Where(is_live.unsqueeze(2), scattered, 0),
            lambda: scattered * is_live.unsqueeze(2).astype(logits.dtype),
        )

    return [loss, *choose(by_product, masked)]


def _align(
    fold: _Fold, table: Tensor, slots: Tensor, blank_slot: Tensor, log_table: Callable[[], Tensor]
) -> tuple[Tensor, Tensor]:
    """The loss `[B]` in the type of the sums, and the labels' posteriors `[2B, half, rows]`.

    `table` holds probabilities, and `slots` says where it has each row's class.
    """
    dtype = table.dtype
    rows, count = fold.classes.sizes()
    width = table.size(2)
    # A row without a label reads the spare column, which is all padding.
    index = op.Where(fold.is_label, slots + arange(count) * width, -1).reshape(1, rows * count)

    def by_row(values: Tensor, parts: int) -> list[Tensor]:
        """From a table, `[half / parts, rows, 2B]` for each remainder of a frame's number."""
        length = op.Div(fold.half, parts)
        flat = values.reshape(length, parts * (count + 1) * width)
        wanted = op.Expand(index.astype(np.int32), vector(length, 1))
        pieces = op.Split.all(flat, axis=1, num_outputs=parts) if parts > 1 else [flat]
        shape = vector(length, rows, count)
        return [op.GatherElements(piece, wanted, axis=1).reshape(shape) for piece in pieces]

    is_frame = fold.frames >= 0
    blanks = table[:, :, blank_slot].astype(np.float64)
    ratios = table.astype(np.float64) * (is_frame.astype(np.float64) / blanks).unsqueeze(2)
    frames, log_blanks = by_row(ratios, BLOCK), op.Log(blanks).sum(0)[:-1]
    # Softmax rounds to 0 what the log domain can still tell apart.
    usable = table.min() > np.finfo(dtype).tiny * 1e3

    def by_column(posteriors: Tensor) -> Tensor:
        return posteriors.reshape(fold.half * rows, count).transpose(1, 0)

    def exactly() -> list[Tensor]:
        logs = op.Max(log_table().astype(_sum_type()), LOG_ZERO)
        in_padding = (~is_frame).astype(logs.dtype).unsqueeze(2) * LOG_ZERO
        emissions = by_row(logs + in_padding, 1)[0]
        shares, posteriors = in_log_domain(
            emissions, logs[:, :-1, blank_slot], fold.skips, fold.start, dtype
        )
        return [op.Where(shares < LOG_ZERO / 4, -np.inf, shares), by_column(posteriors)]

    def attempt(
        wanted: Tensor, method: Callable[[], Attempt], otherwise: Callable[[], list[Tensor]]
    ) -> list[Tensor]:
        def skip() -> list[Tensor]:
            return [log_blanks, full([0, 0, 0], 0, dtype), as_tensor(False)]

        shares, posteriors, trusted = cond(wanted, method, skip)
        return cond(trusted, lambda: [shares + log_blanks, by_column(posteriors)], otherwise)

    shared = (frames, fold.skips, fold.start)

    def fastest_that_holds() -> list[Tensor]:
        by_state = partial(scaled_by_state, *shared, fold.is_label, dtype)
        return attempt(
            usable & (fold.half <= _SHORT),
            partial(scaled_by_column, *shared, dtype),
            partial(attempt, usable, by_state, exactly),
        )

    # The linear domain needs float64's range.
    shares, posteriors = fastest_that_holds() if has_float64.get() else exactly()
    # Rounding can leave a certain label with a probability just above 1.
    loss = op.Max(0.0 - shares.reshape(2, op.Div(count, 2)).sum(0), 0.0)
    return loss, posteriors.reshape(count, fold.half, rows)
