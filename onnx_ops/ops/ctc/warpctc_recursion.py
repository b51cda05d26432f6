"""CTC's forward-backward recursion, on a batch that is folded in the middle of its frames.

Column b holds the first half of sequence b. Column B + b holds its second half, with frames and
labels mirrored, so one Scan carries alpha and beta inward together. At the fold the two trade
places, and a second Scan carries them outward past what the first one stored, which gives the
posteriors with no further pass.

A state is two arrays `[rows, 2B]`, with a row for each label and a dummy row at either end: the
weight of being on that row's label, and of being on the blank before it. Dummy and padding rows
emit nothing. The blanks' posterior is what the labels leave over, so it is never formed.
"""

from collections.abc import Callable
from dataclasses import dataclass

from onnx_ops.graph import Tensor, arange, op, scan, zeros_like
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.graph.shapes.tensor_info import DType

# Stands for log 0: differences of infinities would be NaN.
LOG_ZERO = -1e30

Combine = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Chain:
    """The moves between states: `previous` gives each row's neighbour, `skips` weighs a direct
    move from that label to this one, and `plus` and `times` are the arithmetic of the weights.
    Where each row has a scale of its own, `gains` converts from the neighbour's."""

    previous: Tensor
    skips: Tensor
    plus: Combine = Tensor.__add__
    times: Combine = Tensor.__mul__
    gains: Tensor | None = None

    def advance(self, labels: Tensor, blanks: Tensor) -> tuple[Tensor, Tensor]:
        """The weights that arrive at the next frame, before its emission."""
        moved = self.shifted(labels)
        moved = moved if self.gains is None else moved * self.gains
        arrivals = self.plus(self.plus(labels, blanks), self.times(moved, self.skips))
        return arrivals, self.plus(blanks, moved)

    def shifted(self, state: Tensor) -> Tensor:
        return assume_shape(state[self.previous], state.shape)

    def crossings(self, labels: Tensor, blanks: Tensor) -> Tensor:
        """The weights of the paths that cross the fold into each state. They sum to the total."""
        arrivals, blank_arrivals = self.advance(labels, blanks)
        onto_labels = self.times(arrivals, across(labels))
        return self.plus(onto_labels, self.times(blank_arrivals, self.shifted(across(blanks))))

    def outward(self) -> "Chain":
        last = self.previous.size(0) - 1
        return Chain(last - self.previous[::-1], across(self.skips), self.plus, self.times)


def previous_rows(state: Tensor) -> Tensor:
    return op.Max(arange(state.size(0)) - 1, 0)


def across(state: Tensor) -> Tensor:
    """A state as the other half of its sequence sees it."""
    first, second = op.Split.all(state[::-1], axis=1, num_outputs=2)
    return assume_shape(op.Concat(second, first, axis=1), state.shape)


def log_sum(logs: Tensor) -> Tensor:
    """Along the rows. onnxruntime's ReduceLogSumExp can be wrong beside -inf."""
    peak = logs.max(0)
    return peak + op.Log(op.Exp(logs - peak).sum(0))


def in_log_domain(
    emissions: Tensor, blank_emissions: Tensor, skips: Tensor, start: Tensor, dtype: DType
) -> tuple[Tensor, Tensor]:
    """Each column's share of the log total, and the posteriors. Slow, but right for any input.

    `emissions[frames, rows, 2B]` and `blank_emissions[frames, 2B]` are log-probabilities, in the
    type that the sums are to have. Each frame's largest weight is taken out of its column, or
    float32 would round the posteriors by 1e-3 after some hundred frames.
    """
    wide = emissions.dtype

    def plus(a: Tensor, b: Tensor) -> Tensor:
        # The correction lies between 0 and log 2, so it needs no more precision than the result.
        gap = op.Max(-abs(a - b), -50.0).astype(dtype)
        return op.Max(a, b) + op.Log(1 + op.Exp(gap)).astype(wide)

    def log_of(flags: Tensor) -> Tensor:
        return (~flags).astype(wide) * LOG_ZERO

    inward = Chain(previous_rows(start), log_of(skips), plus, Tensor.__add__)
    outward = inward.outward()

    def go_in(labels: Tensor, blanks: Tensor, frame: Tensor, blank: Tensor) -> list[Tensor]:
        arrivals, blanks = inward.advance(labels, blanks)
        labels, blanks = arrivals + frame, blanks + blank
        peak = op.Max(labels, blanks).max(0)
        return [labels - peak, blanks - peak, peak, arrivals]

    def go_out(labels: Tensor, blanks: Tensor, *per_frame: Tensor) -> list[Tensor]:
        frame, blank, peak, stored = per_frame
        arrivals, blanks = outward.advance(labels, blanks)
        labels, blanks = arrivals + (frame - peak), blanks + (blank - peak)
        return [labels, blanks, op.Exp(op.Clip(stored + labels, -60.0, 0.0).astype(dtype))]

    first = [zeros_like(log_of(start)) + LOG_ZERO, log_of(start)]
    labels, blanks, *stored = scan(go_in, first, [emissions, blank_emissions])
    total = log_sum(inward.crossings(labels, blanks))
    turned = [across(labels) - total, across(blanks) - total]
    *_, posteriors = scan(go_out, turned, [emissions, blank_emissions, *stored], reverse=True)
    return stored[0].sum(0) + total / 2, posteriors
