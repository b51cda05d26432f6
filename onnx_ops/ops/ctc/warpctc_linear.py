"""The folded CTC recursion in float64's linear domain, with two ways of staying in range.

A step is six or seven cheap nodes, several times faster than in the log domain, but some inputs
exceed any range. The outward pass measures that. Tiny false weights are added wherever true ones
could vanish, and the paths that lead back to the true start must make up the whole total.

Both functions take `ratios[k]`, of shape `[blocks, rows, 2B]`: for frame k of each block, the
labels' probabilities over the blank's. Scan reads such inputs without a copy. Both return each
column's share of the log total, the posteriors, and whether these can be trusted.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnx_ops.graph import Tensor, op, scan, zeros_like
from onnx_ops.graph.shapes.tensor_info import DType
from onnx_ops.ops.ctc.warpctc_recursion import LOG_ZERO, Chain, across, log_sum, previous_rows

# Frames between two rescalings. They are unrolled into one Scan step.
BLOCK = 15
# Added to each rescaled blank state, so that underflow can only overstate the total.
_FLOOR = 1e-290
# A column's largest weight after rescaling. The range above it is for the next block's growth.
_PEAK = 1e140
_MAX_ERROR = 1e-11
# With a scale for each row, no row may be empty: the log weights of the false starts.
_FIRST_FALSE_START, _EACH_FURTHER_ROW = -100.0, -30.0

Attempt = tuple[Tensor, Tensor, Tensor]


def scaled_by_column(
    ratios: Sequence[Tensor], skips: Tensor, start: Tensor, dtype: DType
) -> Attempt:
    """The fastest way. It holds while a column's weights span less than about e^950."""
    inward = Chain(previous_rows(start), skips.astype(np.float64))
    outward, start = inward.outward(), start.astype(np.float64)

    def go_in(labels: Tensor, blanks: Tensor, *frames: Tensor) -> list[Tensor]:
        labels, blanks, stored = _block_inward(inward, labels, blanks, frames)
        scale = (labels + blanks).max(0) / _PEAK
        return [labels / scale, blanks / scale + _FLOOR, scale, *stored]

    def go_out(labels: Tensor, blanks: Tensor, scale: Tensor, *block: Tensor) -> list[Tensor]:
        return _block_outward(outward, labels / scale, blanks / scale, block, dtype)

    labels, blanks, scales, *stored = scan(go_in, [zeros_like(start), start], ratios)
    total = inward.crossings(labels, blanks).sum(0)
    turned = [across(labels) / total, across(blanks) / total]
    labels, blanks, posteriors = scan(go_out, turned, [scales, *ratios, *stored], reverse=True)
    shares = op.Log(scales).sum(0) + op.Log(total) / 2
    return shares, posteriors, _is_genuine(inward, start, labels, blanks)


def scaled_by_state(
    ratios: Sequence[Tensor], skips: Tensor, start: Tensor, is_label: Tensor, dtype: DType
) -> Attempt:
    """For any number of frames: only the weights of neighbouring rows must be within range."""
    inward = Chain(previous_rows(start), skips.astype(np.float64))
    outward = inward.outward()
    has_blank = (start | is_label | inward.shifted(is_label)).astype(np.float64)
    start, unused = start.astype(np.float64), 1 - has_blank
    started = op.CumSum(start, 0)
    first_logs = (started - start) * _FIRST_FALSE_START + started * unused * LOG_ZERO
    first_logs += op.CumSum(started - start, 0) * _EACH_FURTHER_ROW
    first_gains = op.Exp((inward.shifted(first_logs) - first_logs) * has_blank) * has_blank

    def go_in(labels: Tensor, blanks: Tensor, gains: Tensor, *frames: Tensor) -> list[Tensor]:
        labels, blanks, stored = _block_inward(replace(inward, gains=gains), labels, blanks, frames)
        scale = labels + blanks + unused
        next_gains = gains * (inward.shifted(scale) / scale)
        return [labels / scale, blanks / scale + _FLOOR, next_gains, scale, gains, *stored]

    def go_out(
        labels: Tensor, blanks: Tensor, scale: Tensor, gains: Tensor, *block: Tensor
    ) -> list[Tensor]:
        chain = replace(outward, gains=outward.shifted(gains))
        return _block_outward(chain, labels / scale, blanks / scale, block, dtype)

    first = [zeros_like(start), has_blank, first_gains]
    labels, blanks, last_gains, scales, gains, *stored = scan(go_in, first, ratios)
    logs = first_logs + op.Log(scales).sum(0)
    arrivals, blank_arrivals = replace(inward, gains=last_gains).advance(labels, blanks)
    onto_labels = op.Log(arrivals * across(labels)) + across(logs)
    onto_blanks = op.Log(blank_arrivals * has_blank) + inward.shifted(across(op.Log(blanks) + logs))
    total = log_sum(op.Concat(onto_labels + logs, onto_blanks + logs, axis=0))
    units = op.Exp(logs + across(logs) - total)
    turned = [across(labels) * units, across(blanks) * units]
    per_block = [scales, gains, *ratios, *stored]
    labels, blanks, posteriors = scan(go_out, turned, per_block, reverse=True)
    # A gain that has underflowed would cut paths in both passes alike.
    connected = (op.Min(gains.min(0), last_gains) + unused).min() > _FLOOR
    # The logarithms above are large, and round accordingly.
    tolerance = _MAX_ERROR + abs(logs * has_blank).max(0) * 1e-14
    return total / 2, posteriors, connected & _is_genuine(inward, start, labels, blanks, tolerance)


def _block_inward(
    chain: Chain, labels: Tensor, blanks: Tensor, frames: Sequence[Tensor]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    stored = []
    for frame in frames:
        arrivals, blanks = chain.advance(labels, blanks)
        labels = arrivals * frame
        stored.append(arrivals)
    return labels, blanks, stored


def _block_outward(
    chain: Chain, labels: Tensor, blanks: Tensor, block: Sequence[Tensor], dtype: DType
) -> list[Tensor]:
    """`block` holds the frames, and then what the inward pass stored for each."""
    products = []
    for frame, stored in reversed(list(zip(block[:BLOCK], block[BLOCK:], strict=True))):
        arrivals, blanks = chain.advance(labels, blanks)
        labels = arrivals * frame
        products.append(stored * labels)
    posteriors = op.Concat(*reversed(products), axis=0).astype(dtype)
    # Denormal numbers would slow down what follows.
    return [labels, blanks, posteriors + np.finfo(dtype).tiny ** 0.8]


def _is_genuine(
    inward: Chain,
    start: Tensor,
    labels: Tensor,
    blanks: Tensor,
    tolerance: Tensor | float = _MAX_ERROR,
) -> Tensor:
    """Whether the true start accounts for every column's total. False also after an overflow."""
    share = (start * (labels + inward.shifted(blanks))).sum(0)
    return op.Equal((~(abs(share - 1) < tolerance)).astype(np.int64).sum(), 0)
