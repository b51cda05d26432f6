"""Find a model's output, and the logits behind it."""

from dataclasses import dataclass

from onnx_ops.errors import InputError
from onnx_ops.graph.builder import op
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.graph.nodes import Node, Tensor
from onnx_ops.graph.reading import fused
from onnx_ops.graph.reading.inclusion import ModelTensors, UnknownTensorError
from onnx_ops.graph.schemas import ONE_TO_ONE
from onnx_ops.graph.shapes import symbols

_ACTIVATIONS = ("Softmax", "LogSoftmax", "log_softmax", "Sigmoid")


def find_tensor(model: ModelTensors, name: str) -> Tensor:
    try:
        return model[name]
    except UnknownTensorError as error:
        raise InputError(error.cause, remedy=error.remedy) from None


def find_output(model: ModelTensors, name: str | None) -> tuple[str, Tensor]:
    """The floating-point tensor of this name, or else the model's first such output."""
    if name is None:
        name = next((name for name, tensor in model.items() if tensor.is_float), None)
    if name is None:
        raise InputError("the model has no floating-point output", remedy="Name a tensor with `of`")
    if not isinstance(name, str):
        raise InputError(f"`of` takes one name here, not {name!r}")
    if not (tensor := find_tensor(model, name)).is_float:
        raise InputError(f"{name!r} is not floating-point, so it has no gradient")
    return name, tensor


def as_scalar(value: object, what: str) -> Tensor:
    if not isinstance(value, Tensor) or not value.is_float:
        raise InputError(f"{what} must be a floating-point tensor of the graph, not {value!r:.60}")
    if any(size != 1 for size in value.facts.shape or ()):
        cause = f"{value} is not a scalar, so it cannot be {what}"
        raise InputError(cause, remedy="Take its mean or its sum")
    return value if value.facts.shape == () else value.reshape()


@dataclass(frozen=True)
class Logits:
    """`values` has the output's shape. `activation` is the node that was left out, if any.

    `class_axis` is the axis of `values` that a softmax ran along, if it is still one axis.
    """

    values: Tensor
    activation: Node | None = None
    class_axis: int | None = None


def logits_behind(output: Tensor) -> Logits:
    """`output` as it would be without its final Softmax, LogSoftmax or Sigmoid."""
    after: list[Node] = []
    node = fused.unfused(output).node
    while node is not None and node.op_type in (*ONE_TO_ONE, "Log"):
        if node.op_type == "Cast" and not node.input.is_float:
            break
        after.append(node)
        node = fused.unfused(node.input).node
    if node is None or node.op_type not in _ACTIVATIONS:
        return Logits(output)
    values = node.input
    axis = None if node.op_type == "Sigmoid" else node.attr("axis", -1) % values.rank
    for step in reversed(after):
        if step.op_type not in ("Identity", "Log"):
            axis = None if axis is None else _moved(axis, step)
            moved = getattr(op, step.op_type)(values, *step.inputs[1:], **step.attrs)
            values = assume_shape(moved, step.output.facts.shape)
    return Logits(values, node, axis)


def logits_for(loss: str, output: Tensor) -> Logits:
    """As `logits_behind`, but refuses an activation that does not fit `loss`."""
    logits = logits_behind(output)
    if (node := logits.activation) is not None and (node.op_type == "Sigmoid") != (loss == "bce"):
        other = "bce" if node.op_type == "Sigmoid" else "cross-entropy"
        raise InputError(
            f"{loss} does not fit a model that ends in this",
            node=str(node),
            remedy=f"Use {other}, or name the logits with `of`",
        )
    return logits


def _moved(axis: int, node: Node) -> int | None:
    """Where `node` puts an axis of its input."""
    before, after = node.input.facts.shape, node.output.facts.shape
    if before is None or after is None:
        return None
    if node.op_type == "Transpose":
        return list(node.attrs.get("perm", range(len(before))[::-1])).index(axis)
    stride = symbols.product(before[axis + 1 :])
    fits = (i for i, size in enumerate(after) if size == before[axis])
    return next((i for i in fits if symbols.product(after[i + 1 :]) == stride), None)
