"""CTC's forward-backward recursion, on a batch that is folded in the middle of its frames.

Column b holds the first half of sequence b. Column B + b holds its second half, with frames and
labels mirrored, so one Scan carries alpha and beta inward together. At the fold the two trade
places, and a second Scan carries them outward past what the first one stored, which gives the
posteriors with no further pass.

A state is two arrays `[rows, 2B]`, with a row for each label and a dummy row at either end: the
weight of being on that row's label, and of being on the blank before it. Dummy and padding rows
emit nothing. The blanks' posterior is what the labels leave over, so it is never formed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_ops.graph import Tensor, arange, op, scan, zeros_like
from onnx_ops.graph.facts import DType
from onnx_ops.graph.idioms import assume_shape

# Frames between two rescalings. They are unrolled into one Scan step.
BLOCK = 8
# Added to each rescaled blank state, so that underflow can only overstate the total.
_FLOOR = 1e-290
_MAX_ERROR = 1e-11
# Stands for log 0: differences of infinities would be NaN.
LOG_ZERO = -1e30

Combine = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Chain:
    """The moves between states: `previous` gives each row's neighbour, `skips` weighs a direct
    move from that label to this one, and `plus` and `times` are the arithmetic of the weights."""

    previous: Tensor
    skips: Tensor
    plus: Combine = Tensor.__add__
    times: Combine = Tensor.__mul__

    def advance(self, labels: Tensor, blanks: Tensor) -> tuple[Tensor, Tensor]:
        """The weights that arrive at the next frame, before its emission."""
        moved = self.shifted(labels)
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


def in_linear_domain(
    ratios: Sequence[Tensor], skips: Tensor, start: Tensor, dtype: DType
) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's share of the log total, the posteriors, and whether both can be trusted.

    `ratios[k]`, of shape `[blocks, rows, 2B]`, holds for frame k of each block the labels'
    probabilities over the blank's, in float64. Scan reads such inputs without a copy.

    A step is six cheap nodes, several times faster than in the log domain, but confidently wrong
    predictions exceed even float64's range. The outward pass measures that: the paths that reach
    the true start, and not `_FLOOR`, must make up the whole total.
    """
    inward = Chain(previous_rows(start), skips.astype(np.float64))
    outward, start = inward.outward(), start.astype(np.float64)

    def go_in(labels: Tensor, blanks: Tensor, *frames: Tensor) -> list[Tensor]:
        stored = []
        for frame in frames:
            arrivals, blanks = inward.advance(labels, blanks)
            labels = arrivals * frame
            stored.append(arrivals)
        scale = (labels + blanks).max(0)
        return [labels / scale, blanks / scale + _FLOOR, scale, *stored]

    def go_out(labels: Tensor, blanks: Tensor, scale: Tensor, *block: Tensor) -> list[Tensor]:
        labels, blanks, products = labels / scale, blanks / scale, []
        for frame, stored in reversed(list(zip(block[:BLOCK], block[BLOCK:], strict=True))):
            arrivals, blanks = outward.advance(labels, blanks)
            labels = arrivals * frame
            products.append(stored * labels)
        posteriors = op.Concat(*reversed(products), axis=0).astype(dtype)
        # Denormal numbers would slow down what follows.
        return [labels, blanks, posteriors + np.finfo(dtype).tiny ** 0.8]

    labels, blanks, scales, *stored = scan(go_in, [zeros_like(start), start], ratios)
    total = inward.crossings(labels, blanks).sum(0)
    turned = [across(labels) / total, across(blanks) / total]
    labels, blanks, posteriors = scan(go_out, turned, [scales, *ratios, *stored], reverse=True)
    genuine = (start * (labels + inward.shifted(blanks))).sum(0)
    doubts = (~(abs(genuine - 1) < _MAX_ERROR)).astype(np.int64).sum()
    return op.Log(scales).sum(0) + op.Log(total) / 2, posteriors, op.Equal(doubts, 0)


def in_log_domain(
    emissions: Tensor, blank_emissions: Tensor, skips: Tensor, start: Tensor, dtype: DType
) -> tuple[Tensor, Tensor]:
    """The same results for any input, from float64 log-probabilities `[frames, rows, 2B]`."""

    def plus(a: Tensor, b: Tensor) -> Tensor:
        # The correction lies between 0 and log 2, so it needs no more precision than the result.
        gap = op.Max(-abs(a - b), -50.0).astype(dtype)
        return op.Max(a, b) + op.Log(1 + op.Exp(gap)).astype(np.float64)

    def log_of(flags: Tensor) -> Tensor:
        return (~flags).astype(np.float64) * LOG_ZERO

    inward = Chain(previous_rows(start), log_of(skips), plus, Tensor.__add__)
    outward = inward.outward()

    def go_in(labels: Tensor, blanks: Tensor, frame: Tensor, blank: Tensor) -> list[Tensor]:
        arrivals, blanks = inward.advance(labels, blanks)
        return [arrivals + frame, blanks + blank, arrivals]

    def go_out(labels: Tensor, blanks: Tensor, *per_frame: Tensor) -> list[Tensor]:
        frame, blank, stored = per_frame
        arrivals, blanks = outward.advance(labels, blanks)
        labels = arrivals + frame
        return [labels, blanks + blank, op.Exp(op.Clip(stored + labels, -60.0, 0.0).astype(dtype))]

    first = [zeros_like(log_of(start)) + LOG_ZERO, log_of(start)]
    labels, blanks, stored = scan(go_in, first, [emissions, blank_emissions])
    crossings = inward.crossings(labels, blanks)
    peak = crossings.max(0)
    total = peak + op.Log(op.Exp(crossings - peak).sum(0))
    turned = [across(labels) - total, across(blanks) - total]
    *_, posteriors = scan(go_out, turned, [emissions, blank_emissions, stored], reverse=True)
    return total / 2, posteriors
