"""The textbook CTC recursion in float64, one sequence at a time."""

import numpy as np

from onnx_ops.errors import InputError
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.log_softmax import log_softmax


def loss_and_gradient(logits: Array, label: Array, blank: int) -> tuple[float, Array]:
    """For `logits[n, C]`: -log P(label), and its gradient for the logits."""
    frames, classes = logits.shape
    if np.any((label < 0) | (label >= classes) | (label == blank)):
        raise InputError("a label is out of range or equal to blank")
    if frames < max(1, len(label) + np.sum(label[1:] == label[:-1])):
        return 0.0, np.zeros(logits.shape)
    states = np.full(2 * len(label) + 1, blank)
    states[1::2] = label
    log_p = log_softmax.function(logits.astype(np.float64))
    emissions = log_p[:, states]
    with np.errstate(invalid="ignore"):
        before = _arrivals(emissions, states)
        after = _arrivals(emissions[::-1, ::-1], states[::-1])[::-1, ::-1]
        through = before + emissions + after
        total = np.logaddexp.reduce(through[0])
    if total == -np.inf:
        return np.inf, np.zeros(logits.shape)
    gradient = np.exp(log_p)
    np.subtract.at(gradient.T, states, np.exp(through - total).T)
    return max(-total, 0.0), gradient


def _arrivals(emissions: Array, states: Array) -> Array:
    """The log-probability of reaching each state at each frame, before that frame's emission."""
    may_skip = states[2:] != states[:-2]
    arrivals = np.full(emissions.shape, -np.inf)
    arrivals[0, :2] = 0
    for t in range(1, len(emissions)):
        last, now = arrivals[t - 1] + emissions[t - 1], arrivals[t]
        now[:] = last
        now[1:] = np.logaddexp(now[1:], last[:-1])
        now[2:] = np.logaddexp(now[2:], np.where(may_skip, last[:-2], -np.inf))
    return arrivals
