"""ctc_beam_search, which exists only as a Python op."""

from dataclasses import dataclass

import numpy as np

from onnx_ops.errors import GraphError, InputError
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.ctc.ctc_greedy_decode import DECODER_INPUTS, check_frames, sample_frames
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.log_softmax import log_softmax
from onnx_ops.ops.ragged import ragged_numpy


@operator(
    inputs=DECODER_INPUTS,
    outputs={"tokens": "int64[B,K,T]", "token_lengths": "int64[B,K]", "scores": "float[B,K]"},
)
def ctc_beam_search(
    logits: Array, logits_lengths: Array, *, blank: int = 0, beam_width: int = 10, top_k: int = 1
) -> tuple[Array, Array, Array]:
    """Prefix beam search: the `top_k` likeliest token sequences, best first, padded with -1.

    A score is the log-probability of those of the sequence's alignments that stayed in the beam.
    Where fewer than `top_k` sequences are possible, the rest are empty and score -inf.
    """
    frames, batch, _ = logits.shape
    ragged_numpy.checked_lengths(logits_lengths, frames, "logits_lengths")
    tokens = np.full((batch, top_k, frames), -1)
    lengths, scores = np.zeros((batch, top_k), np.int64), np.full((batch, top_k), -np.inf)
    for b, count in enumerate(logits_lengths):
        log_probs = log_softmax.function(logits[:count, b].astype(np.float64))
        if np.isnan(log_probs).any():
            raise InputError(f"the logits of sequence {b} are not finite", node="ctc_beam_search")
        for k, (found, score) in enumerate(_search(log_probs, blank, beam_width)[:top_k]):
            tokens[b, k, : len(found)], lengths[b, k], scores[b, k] = found, len(found), score
    return tokens, lengths, scores


class _Prefixes:
    """Numbers each token sequence, so that extending or comparing one costs the same at any length.

    Number 0 is the empty sequence.
    """

    def __init__(self, blank: int) -> None:
        self.parents, self.last_tokens = [-1], [blank]
        self._numbers: dict[tuple[int, int], int] = {}

    def extended(self, prefix: int, token: int) -> int:
        if (prefix, token) not in self._numbers:
            self._numbers[prefix, token] = len(self.parents)
            self.parents.append(prefix)
            self.last_tokens.append(token)
        return self._numbers[prefix, token]

    def tokens(self, prefix: int) -> list[int]:
        backwards = []
        while prefix:
            backwards.append(self.last_tokens[prefix])
            prefix = self.parents[prefix]
        return backwards[::-1]


@dataclass(frozen=True)
class _Beam:
    """Prefixes, best first, with the log-probabilities of their two kinds of alignment."""

    prefixes: list[int]
    ending_in_blank: Array
    ending_in_token: Array

    @property
    def totals(self) -> Array:
        totals: Array = np.logaddexp(self.ending_in_blank, self.ending_in_token)
        return totals


def _search(log_probs: Array, blank: int, width: int) -> list[tuple[list[int], float]]:
    tree = _Prefixes(blank)
    beam = _Beam([0], np.zeros(1), np.full(1, -np.inf))
    for frame in log_probs:
        beam = _advance(beam, tree, frame, blank, width)
    return list(zip(map(tree.tokens, beam.prefixes), beam.totals, strict=True))


def _advance(beam: _Beam, tree: _Prefixes, frame: Array, blank: int, width: int) -> _Beam:
    """Candidate `[i, c]` is prefix i followed by class c, or prefix i itself if c is the blank."""
    rows, totals = np.arange(len(beam.prefixes)), beam.totals
    last = [tree.last_tokens[prefix] for prefix in beam.prefixes]
    in_token = totals[:, None] + frame
    in_token[rows, last] = beam.ending_in_blank + frame[last]  # a repeat needs a blank before it
    in_token[:, blank] = beam.ending_in_token + frame[last]
    row_of = {prefix: row for row, prefix in enumerate(beam.prefixes)}
    for row, prefix in enumerate(beam.prefixes):
        # Where the beam already holds an extension, the two candidates are one prefix.
        if (parent := row_of.get(tree.parents[prefix])) is not None:
            in_token[row, blank] = np.logaddexp(in_token[row, blank], in_token[parent, last[row]])
            in_token[parent, last[row]] = -np.inf
    in_blank = totals + frame[blank]

    candidates = in_token.copy()
    candidates[:, blank] = np.logaddexp(in_token[:, blank], in_blank)
    rows, classes = np.divmod(_best(candidates.ravel(), width), len(frame))
    prefixes = [
        beam.prefixes[row] if c == blank else tree.extended(beam.prefixes[row], c)
        for row, c in zip(rows.tolist(), classes.tolist(), strict=True)
    ]
    ending_in_blank = np.where(classes == blank, in_blank[rows], -np.inf)
    return _Beam(prefixes, ending_in_blank, in_token[rows, classes])


def _best(scores: Array, count: int) -> Array:
    """The indices of the highest finite scores, best first. Ties go to the lowest index."""
    least = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    (contenders,) = np.nonzero((scores >= least) & (scores > -np.inf))
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]


@ctc_beam_search.guards
def _check_widths(beam_width: int, top_k: int) -> None:
    if not 1 <= top_k <= beam_width:
        raise GraphError(f"top_k is {top_k}, but must be from 1 to beam_width, {beam_width}")


ctc_beam_search.guards(check_frames)
ctc_beam_search.sampler(sample_frames)
