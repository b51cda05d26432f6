"""ctc_forced_align: the Viterbi path through CTC's states.

State 2k is the blank before label k, and state 2k + 1 is label k. A path moves on by 0 or 1 states
a frame, or by 2 from a label to a different one. Among equally good moves, the shortest wins.
"""

import numpy as np

from onnx_ops.graph import Tensor, arange, as_tensor, full, op, scan, vector
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.ctc.warpctc import warpctc
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.log_softmax import log_softmax
from onnx_ops.ops.ragged import ragged_numpy


@operator(
    inputs={
        "logits": "float[T,B,C]",
        "labels": "int64[B,L]",
        "logits_lengths": "int64[B]",
        "label_lengths": "int64[B]",
    },
    outputs={
        "path": "int64[B,T]",
        "path_scores": "float[B]",
        "starts": "int64[B,L]",
        "ends": "int64[B,L]",
        "token_scores": "float[B,L]",
    },
)
def ctc_forced_align(
    logits: Array, labels: Array, logits_lengths: Array, label_lengths: Array, *, blank: int = 0
) -> tuple[Array, Array, Array, Array, Array]:
    """The likeliest CTC path that spells each label sequence, and where its tokens lie.

    `path` has one class a frame, and `path_scores` is its log-probability. Token `k` takes the
    frames from `starts[b,k]` up to, but not including, `ends[b,k]`, and `token_scores[b,k]` is its
    mean log-probability there. Padding is -1, with a token score of 0. A sequence that has no path,
    such as one with too few frames, is all padding and has the path score -inf.
    """
    frames, batch, _ = logits.shape
    ragged_numpy.checked_lengths(logits_lengths, frames, "logits_lengths")
    ragged_numpy.checked_lengths(label_lengths, labels.shape[1], "label_lengths")
    path, path_scores = np.full((batch, frames), -1), np.zeros(batch)
    starts, ends = np.full(labels.shape, -1), np.full(labels.shape, -1)
    token_scores = np.zeros(labels.shape)
    for b, (count, length) in enumerate(zip(logits_lengths, label_lengths, strict=True)):
        classes = np.full(2 * length + 1, blank)
        classes[1::2] = labels[b, :length]
        emissions = log_softmax.function(logits[:count, b])[:, classes]
        states, path_scores[b] = _numpy_viterbi(emissions, classes)
        if path_scores[b] > -np.inf:
            path[b, :count] = classes[states]
            for k in range(length):
                starts[b, k], ends[b, k] = np.searchsorted(states, [2 * k + 1, 2 * k + 2])
                token_scores[b, k] = emissions[starts[b, k] : ends[b, k], 2 * k + 1].mean()
    return path, path_scores, starts, ends, token_scores


def _numpy_viterbi(emissions: Array, classes: Array) -> tuple[Array, float]:
    best = np.full(len(classes), -np.inf, emissions.dtype)
    best[0] = 0
    moves = []
    for frame in [*emissions, np.zeros_like(best)]:  # the extra frame leads into the last blank
        options = np.full((3, len(classes)), -np.inf, best.dtype)
        options[0], options[1, 1:] = best, best[:-1]
        options[2, 2:] = np.where(classes[2:] != classes[:-2], best[:-2], -np.inf)
        moves.append(options.argmax(0))
        best = options.max(0) + frame
    states = [len(classes) - 1]
    for move in reversed(moves[1:]):
        states.append(states[-1] - move[states[-1]])
    return np.array(states[:0:-1], np.int64), best[-1]


@ctc_forced_align.graph
def _graph(
    logits: Tensor, labels: Tensor, logits_lengths: Tensor, label_lengths: Tensor, blank: int
) -> tuple[Tensor, ...]:
    (frames, batch, _), width = logits.sizes(), labels.size(1)
    tokens = op.Where(arange(width) < label_lengths[:, None], labels, blank)
    blanks = full([batch, 2 * width + 1], blank, np.int64)
    odd = op.Expand(2 * arange(width) + 1, op.Shape(labels))
    classes = op.ScatterElements(blanks, odd, tokens, axis=1)
    log_probs = op.LogSoftmax(logits, axis=2)
    index = op.Expand(classes, vector(frames, 1, 1))
    emissions = op.GatherElements(log_probs, index, axis=2)
    states, path_scores = _viterbi(emissions, classes, logits_lengths, 2 * label_lengths[:, None])

    on_path = (arange(frames) < logits_lengths[:, None]) & (path_scores[:, None] > -np.inf)
    path = op.Where(on_path, op.GatherElements(classes, states, axis=1), -1)
    emitted = op.GatherElements(emissions, states.swapaxes(0, 1)[..., None], axis=2)
    # Blanks and padding count towards a spare last token.
    owners = op.Where(on_path & (states % 2 > 0), states // 2, width)

    def for_each_token(values: Tensor, start: float, reduction: str) -> Tensor:
        spread = op.Expand(values, op.Shape(owners))
        totals = full([batch, width + 1], start, values.dtype)
        return op.ScatterElements(totals, owners, spread, axis=1, reduction=reduction)[:, :-1]

    ends = for_each_token(arange(frames) + 1, -1, "max")
    counts = for_each_token(as_tensor(1), 0, "add")
    sums = for_each_token(emitted.squeeze(2).swapaxes(0, 1), 0, "add")
    return path, path_scores, ends - counts, ends, sums / op.Max(counts, 1).astype(sums.dtype)


def _viterbi(
    emissions: Tensor, classes: Tensor, lengths: Tensor, last_states: Tensor
) -> tuple[Tensor, Tensor]:
    """The states `[B,T]` of the best paths, and their scores."""
    (frames, batch, states), dtype = emissions.sizes(), emissions.dtype

    def only(allowed: Tensor) -> Tensor:
        return op.Where(allowed, as_tensor(0, dtype), -np.inf)

    # After its own frames, of which none is the extra one, a path must be in the last blank.
    padded = op.Concat(emissions, full([1, batch, states], 0, dtype), axis=0)
    running = (arange(frames + 1)[:, None] < lengths)[..., None]
    padded = op.Where(running, padded, only(op.Equal(arange(states), last_states)))
    before = op.Concat(classes[:, :1], classes[:, :1], classes, axis=1)[:, :-2]
    skip_cost, impossible = only(~op.Equal(classes, before)), full([batch, 2], -np.inf, dtype)

    def forward(stay: Tensor, frame: Tensor) -> list[Tensor]:
        shifted = op.Concat(impossible, stay, axis=1)
        step, skip = shifted[:, 1:-1], shifted[:, :-2] + skip_cost
        near = op.Max(stay, step)
        move = op.Max((step > stay).astype(np.int32), (skip > near).astype(np.int32) * 2)
        return [op.Max(near, skip) + frame, move.astype(np.uint8)]

    def backward(state: Tensor, moves: Tensor) -> list[Tensor]:
        return [state - op.GatherElements(moves, state, axis=1).astype(np.int64), state]

    start = op.Expand(only(arange(states) < 1), op.Shape(classes))
    best, moves = scan(forward, [start], [padded])
    _, visited = scan(backward, [last_states], [moves], reverse=True)
    scores = op.GatherElements(best, last_states, axis=1).squeeze(1)
    return visited[:-1].squeeze(2).swapaxes(0, 1), scores


# It takes the same inputs as the loss.
ctc_forced_align.guard_functions += warpctc.guard_functions
ctc_forced_align.sample_function = warpctc.sample_function
