"""Losses on the probabilities of classes, with PyTorch's formulas where it has them."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from onnx_ops.errors import InputError
from onnx_ops.graph.builder import op
from onnx_ops.graph.helpers import count_of, guarded, input_like
from onnx_ops.graph.nodes import Size, Tensor, as_tensor, constant
from onnx_ops.graph.reading.inclusion import ModelTensors
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.training.losses.layout import class_axis_of
from onnx_ops.training.losses.objective import (
    Fraction,
    Objective,
    count_true,
    mean_of,
    refuse_labels,
)
from onnx_ops.training.losses.outputs import Logits, logits_behind, logits_for


def cross_entropy(
    model: ModelTensors,
    of: str,
    *,
    class_axis: int | None,
    ignore_index: int,
    label_smoothing: float,
    class_weights: Sequence[float] | None,
    soft_labels: bool,
) -> Objective:
    """`-log p` of each label's class, or its expectation under soft labels."""
    logits = logits_for("cross-entropy", model[of])
    scores, axis = logits.values, class_axis_of(logits, class_axis)
    if scores.shape[axis] == 1:
        raise InputError(f"{of!r} has one class, so cross-entropy is always 0", remedy="Use bce")
    log_p, weights = op.LogSoftmax(scores, axis=axis), None
    if class_weights is not None:
        weights = _one_for_each_class(class_weights, scores, axis)
        log_p = log_p * weights.unsqueeze(*range(1, scores.rank - axis))
    predicted = partial(op.ArgMax, axis=axis, keepdims=0)
    if soft_labels:
        given, shares = input_like("labels", scores)
        samples = op.Size(scores) // scores.size(axis)
        count = guarded(samples, (shares < 0) | (shares > 1), "soft labels must be from 0 to 1")
        # A class that the model rules out costs nothing while its share is 0.
        terms = op.Where(shares > 0, shares * log_p, 0.0).sum(axis)
        value = mean_of(-_smoothed(terms, log_p, axis, label_smoothing).sum(), count)

        def agreement() -> Fraction:
            return count_true(op.Equal(predicted(scores), predicted(shares))), count

        return Objective(value, [given], count, {"accuracy": agreement})

    others = [other for other in range(scores.rank) if other != axis]
    given, labels = input_like("labels", scores, np.int64, others)
    counted = ~op.Equal(labels, ignore_index)
    classes = op.Where(counted, labels, 0)
    outside = (classes < 0) | (classes >= scores.size(axis))
    classes = guarded(classes, outside, "labels holds a class that the model does not have")
    terms = op.GatherElements(log_p, classes.unsqueeze(axis), axis=axis).squeeze(axis)
    total = -op.Where(counted, _smoothed(terms, log_p, axis, label_smoothing), 0.0).sum()
    labelled = count_true(counted)
    count = labelled if weights is None else op.Where(counted, weights[classes], 0.0).sum()

    def hits() -> Fraction:
        return count_true(counted & op.Equal(predicted(scores), classes)), labelled

    fixed = size if isinstance(size := scores.size(axis), int) else None
    check = None if fixed is None else partial(_check_labels, fixed, ignore_index)
    return Objective(
        mean_of(total, count), [given], count, {"accuracy": hits}, classes=fixed, check=check
    )


def _smoothed(terms: Tensor, log_p: Tensor, axis: int, share: float) -> Tensor:
    return (1 - share) * terms + share * log_p.mean(axis) if share else terms


def _one_for_each_class(values: Sequence[float], scores: Tensor, axis: int) -> Tensor:
    weights, classes = constant(values, scores.dtype), scores.size(axis)
    if not isinstance(classes, int):
        wrong = ~op.Equal(classes, len(values))
        return guarded(weights, wrong, "class_weights needs one weight for each class")
    if classes != len(values):
        raise InputError(f"there are {len(values)} class weights for {classes} classes")
    return weights


def _check_labels(classes: int, ignore_index: int, arrays: Mapping[str, Array]) -> None:
    labels = arrays["labels"]
    wrong = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
    refuse_labels(labels, wrong, f"The classes are 0 to {classes - 1}")


def _fractions_like(x: Tensor, count: Size) -> tuple[Tensor, Tensor, Tensor]:
    """The input `targets`, its value, and `count` once that is known to be from 0 to 1."""
    given, targets = input_like("targets", x)
    outside = (targets < 0) | (targets > 1)
    return given, targets, guarded(as_tensor(count), outside, "targets must be from 0 to 1")


def bce(model: ModelTensors, of: str) -> Objective:
    """`-t log p - (1 - t) log(1 - p)` for each element."""
    z = logits_for("bce", model[of]).values
    given, targets, count = _fractions_like(z, op.Size(z))
    # This is log(1 + exp(z)) whatever the shift is, so Relu's kink at 0 cancels in the gradient.
    shift = op.Relu(z)
    terms = shift - z * targets + op.Log(op.Exp(-shift) + op.Exp(z - shift))

    def accuracy() -> Fraction:
        return count_true(op.Equal(z > 0, targets > 0.5)), count

    return Objective(mean_of(terms.sum(), count), [given], count, {"accuracy": accuracy})


def dice(model: ModelTensors, of: str, *, class_axis: int | None, smooth: float) -> Objective:
    """`1 - (2 sum(p t) + smooth) / (sum(p) + sum(t) + smooth)` for each sample, and each class."""
    logits = logits_behind(model[of])
    scores, activation = logits.values, logits.activation and logits.activation.op_type
    if scores.rank < 2:
        raise InputError(f"dice needs a batch axis and at least one more, but {of!r} is {scores}")
    kept, p = {0}, op.Sigmoid(scores)
    if activation not in (None, "Sigmoid") or class_axis is not None:
        axis = class_axis_of(Logits(scores) if activation == "Sigmoid" else logits, class_axis)
        kept.add(axis)
        if activation != "Sigmoid" and scores.shape[axis] != 1:
            p = op.Softmax(scores, axis=axis)
    given, targets, count = _fractions_like(p, count_of(map(p.size, kept)))
    summed = [axis for axis in range(p.rank) if axis not in kept]
    overlap = (2 * (p * targets).sum(summed) + smooth) / ((p + targets).sum(summed) + smooth)
    return Objective(mean_of((1 - overlap).sum(), count), [given], count)
