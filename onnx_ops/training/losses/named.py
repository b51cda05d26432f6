"""Attach a loss to a model's output."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace

import numpy as np
from numpy.typing import DTypeLike

from onnx_ops import ops
from onnx_ops.errors import InputError, suggest
from onnx_ops.graph.builder import Size, Tensor, as_tensor, constant, op, vector
from onnx_ops.graph.helpers import arange, assume_shape, fails_if, full, guarded
from onnx_ops.graph.reading.importer import Imported
from onnx_ops.graph.shapes.symbols import Dim, Symbol
from onnx_ops.graph.shapes.tensor_info import TensorInfo
from onnx_ops.training.losses.layout import class_axis_of, time_first
from onnx_ops.training.losses.outputs import Logits, find_output, logits_behind

METADATA_KEY = "onnx_ops.loss"


@dataclass(frozen=True)
class Loss:
    """A loss with its options. `name` is ctc, cross-entropy, bce, mse, or a scalar of the model.

    `logits_lengths` names a tensor of the model that holds each sample's number of frames.
    """

    name: str
    layout: str | None = field(default=None, kw_only=True)
    blank: int = field(default=0, kw_only=True)
    logits_lengths: str | None = field(default=None, kw_only=True)
    class_axis: int | None = field(default=None, kw_only=True)
    ignore_index: int = field(default=-100, kw_only=True)
    label_smoothing: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise InputError(f"a loss is a name or a `Loss`, not {self.name!r}")
        for option in fields(self)[1:]:
            given = getattr(self, option.name) != option.default
            if given and option.name not in _OPTIONS.get(self.name, ()):
                raise InputError(f"the loss {self.name!r} has no option `{option.name}`")
        if not 0 <= self.label_smoothing <= 1:
            raise InputError(f"`label_smoothing` must be from 0 to 1, not {self.label_smoothing}")


LossLike = str | Loss
# A metric's numerator and denominator in one batch.
Fraction = tuple[Tensor, Size]


@dataclass(frozen=True)
class Objective:
    """A scalar to minimise, with the inputs that it adds to the model's.

    `count` is how many terms `value` is the mean of. `reports` are further outputs of a step.
    """

    value: Tensor
    inputs: Sequence[Tensor] = ()
    count: Size = 1
    metrics: dict[str, Callable[[], Fraction]] = field(default_factory=dict)
    reports: dict[str, Tensor] = field(default_factory=dict)
    classes: int | None = None
    metadata: dict[str, str] = field(default_factory=dict)


def attach_loss(model: Imported, loss: LossLike, of: str | None) -> Objective:
    loss = loss if isinstance(loss, Loss) else Loss(loss)
    if loss.name in _LOSSES:
        of, output = find_output(model, of)
        objective = _LOSSES[loss.name](loss, model, of, output)
    else:
        objective = _own_scalar(model, loss.name, of)
    added = [str(tensor.name) for tensor in objective.inputs]
    names = {*(tensor.name for tensor in model.inputs), *model.outputs}
    for name in [*added, *([] if loss.name == "loss" else ["loss"])]:
        if name in names:
            raise InputError(
                f"the loss needs the name {name!r}, which the model already uses",
                remedy="Rename the model's, or train on the model's own loss by its name",
            )
    record = asdict(loss) | {"classes": objective.classes, "inputs": {name: name for name in added}}
    return replace(objective, metadata={METADATA_KEY: json.dumps(record)})


def _own_scalar(model: Imported, name: str, of: str | None) -> Objective:
    if name not in model.tensors:
        remedy = f"Use {', '.join(_LOSSES)}, or the name of a scalar output"
        raise InputError(
            f"there is no loss {name!r}", remedy=suggest(name, [*_LOSSES, *model.outputs]) or remedy
        )
    if of not in (None, name):
        raise InputError(f"the loss is the model's own {name!r}, so `of` has no use")
    _, value = find_output(model, name)
    if any(size != 1 for size in value.facts.shape or ()):
        raise InputError(f"{value} is not a scalar, so it cannot be the loss")
    return Objective(value if value.facts.shape == () else value.reshape())


def _input_like(name: str, dtype: DTypeLike, x: Tensor, axes: Sequence[int]) -> list[Tensor]:
    """An input with the sizes of these axes of `x`, and its value once that is checked.

    Unchecked, a wrong shape would broadcast in silence.
    """
    shape = tuple(x.shape[axis] for axis in axes)
    dims = tuple(size if isinstance(size, int) else Symbol(size.label) for size in shape)
    given = Tensor(TensorInfo(np.dtype(dtype), dims), name=name)
    if dims == shape:
        return [given, given]
    wanted = vector(*(x.size(axis) for axis in axes))
    zero = fails_if(~op.Equal(op.Shape(given), wanted), f"{name} does not fit the output's shape")
    return [given, assume_shape(op.Reshape(given, wanted + zero, allowzero=1), shape)]


def _logits(output: Tensor, loss: Loss) -> Logits:
    logits = logits_behind(output)
    if (node := logits.activation) is not None and (node.op_type == "Sigmoid") != (
        loss.name == "bce"
    ):
        other = "bce" if node.op_type == "Sigmoid" else "cross-entropy"
        raise InputError(
            f"{loss.name} does not fit a model that ends in this",
            node=str(node),
            remedy=f"Use {other}, or name the logits with `of`",
        )
    return logits


def _mean(total: Tensor, count: Size) -> Tensor:
    """The mean of no terms is 0."""
    return total / op.Max(as_tensor(count).astype(total.dtype), 1.0)


def _fixed(size: Dim) -> int | None:
    return size if isinstance(size, int) else None


def _count(condition: Tensor) -> Tensor:
    return condition.astype(np.int64).sum()


def ctc_frames(
    loss: Loss, model: Imported, of: str, output: Tensor
) -> tuple[Tensor, Tensor, list[Tensor], int]:
    """Logits as [frames, batch, classes], their lengths, any input for those, and the blank."""
    logits = _logits(output, loss)
    class_axis = class_axis_of(logits, loss.class_axis) if output.rank == 3 else None
    scores = time_first(model, of, logits.values, loss.layout, class_axis)
    blank, classes = loss.blank, scores.shape[2]
    if isinstance(classes, int):
        if not -classes <= blank < classes:
            raise InputError(f"the blank is {blank}, but the model has {classes} classes")
        blank %= classes
    if loss.logits_lengths is not None:
        return scores, _model_lengths(model, loss.logits_lengths), [], blank
    optional, frames = _optional_lengths(scores.size(1), scores.size(0))
    return scores, frames, [optional], blank


def _ctc(loss: Loss, model: Imported, of: str, output: Tensor) -> Objective:
    scores, frames, optional, blank = ctc_frames(loss, model, of, output)
    batch = scores.size(1)
    rows = batch if isinstance(batch, int) else Symbol("batch")
    labels = Tensor(TensorInfo(np.dtype(np.int64), (rows, Symbol("label_length"))), name="labels")
    given, lengths = _input_like("label_lengths", np.int64, scores, [1])
    losses, _ = ops.warpctc(scores, labels, frames, lengths, blank=blank)
    repeats = op.Equal(labels[:, 1:], labels[:, :-1])
    repeats &= arange(labels.size(1))[1:] < lengths[:, None]
    needed = lengths + repeats.astype(np.int64).sum(1)

    def error_rate() -> Fraction:
        tokens, counts = ops.ctc_greedy_decode(scores, frames, blank=blank)
        return ops.edit_distance(tokens, counts, labels, lengths).sum(), lengths.sum()

    return Objective(
        _mean(losses.sum(), batch),
        [labels, given, *optional],
        batch,
        {"error_rate": error_rate},
        {"too_short": _count(frames < needed)},
        _fixed(scores.shape[2]),
    )


def _optional_lengths(batch: Size, frames: Size) -> tuple[Tensor, Tensor]:
    """An input whose default is empty, which stands for all frames."""
    facts = TensorInfo(np.dtype(np.int64), (Symbol(),))
    given = Tensor(facts, name="logits_lengths", data=constant([]).data)
    wrong = (op.Size(given) > 0) & ~op.Equal(op.Size(given), batch)
    count = guarded(as_tensor(batch), wrong, "logits_lengths needs one length for each sample")
    return given, op.Concat(given, full([batch], 0, np.int64) + frames, axis=0)[:count]


def _model_lengths(model: Imported, name: str) -> Tensor:
    if name not in model.tensors:
        raise InputError(f"the model has no tensor {name!r}", remedy=suggest(name, model.tensors))
    if (lengths := model.tensors[name]).is_float or lengths.rank != 1:
        raise InputError(f"`logits_lengths` must be a vector of integers, not {lengths}")
    return lengths.astype(np.int64)


def _cross_entropy(loss: Loss, model: Imported, of: str, output: Tensor) -> Objective:
    logits = _logits(output, loss)
    scores, axis = logits.values, class_axis_of(logits, loss.class_axis)
    if scores.shape[axis] == 1:
        raise InputError(f"{of!r} has one class, so cross-entropy is always 0", remedy="Use bce")
    others = [other for other in range(scores.rank) if other != axis]
    given, labels = _input_like("labels", np.int64, scores, others)
    counted = ~op.Equal(labels, loss.ignore_index)
    classes = op.Where(counted, labels, 0)
    outside = (classes < 0) | (classes >= scores.size(axis))
    classes = guarded(classes, outside, "labels holds a class that the model does not have")
    log_p = op.LogSoftmax(scores, axis=axis)
    terms = op.GatherElements(log_p, classes.unsqueeze(axis), axis=axis).squeeze(axis)
    if loss.label_smoothing:
        terms = (1 - loss.label_smoothing) * terms + loss.label_smoothing * log_p.mean(axis)
    count = _count(counted)

    def accuracy() -> Fraction:
        return _count(counted & op.Equal(op.ArgMax(scores, axis=axis, keepdims=0), classes)), count

    value = _mean(-op.Where(counted, terms, 0.0).sum(), count)
    return Objective(
        value, [given], count, {"accuracy": accuracy}, classes=_fixed(scores.shape[axis])
    )


def _bce(loss: Loss, model: Imported, of: str, output: Tensor) -> Objective:
    z = _logits(output, loss).values
    given, targets = _input_like("targets", z.dtype, z, range(z.rank))
    count = guarded(op.Size(z), (targets < 0) | (targets > 1), "targets must be from 0 to 1")
    # This is log(1 + exp(z)) whatever the shift is, so Relu's kink at 0 cancels in the gradient.
    shift = op.Relu(z)
    terms = shift - z * targets + op.Log(op.Exp(-shift) + op.Exp(z - shift))

    def accuracy() -> Fraction:
        return _count(op.Equal(z > 0, targets > 0.5)), count

    return Objective(_mean(terms.sum(), count), [given], count, {"accuracy": accuracy})


def _mse(loss: Loss, model: Imported, of: str, output: Tensor) -> Objective:
    given, targets = _input_like("targets", output.dtype, output, range(output.rank))
    error, count = output - targets, op.Size(output)
    return Objective(_mean((error * error).sum(), count), [given], count)


_LOSSES = {"ctc": _ctc, "cross-entropy": _cross_entropy, "bce": _bce, "mse": _mse}
_OPTIONS = {
    "ctc": ("layout", "blank", "logits_lengths", "class_axis"),
    "cross-entropy": ("class_axis", "ignore_index", "label_smoothing"),
}
