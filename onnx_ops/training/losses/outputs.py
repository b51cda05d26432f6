"""Find a model's output, and the logits behind it."""

from dataclasses import dataclass

from onnx_ops.errors import InputError, suggest
from onnx_ops.graph.builder import Tensor, op
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.graph.nodes import Node
from onnx_ops.graph.reading.importer import Imported
from onnx_ops.graph.shapes import symbols

_ACTIVATIONS = ("Softmax", "LogSoftmax", "log_softmax", "Sigmoid")
_REARRANGING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast")


def find_output(model: Imported, name: str | None) -> tuple[str, Tensor]:
    """The floating-point tensor of this name, or else the model's first such output."""
    if name is None:
        name = next((name for name, tensor in model.outputs.items() if tensor.is_float), None)
    if name is None:
        raise InputError("the model has no floating-point output", remedy="Name a tensor with `of`")
    tensor = model.outputs.get(name, model.tensors.get(name))
    if tensor is None:
        raise InputError(f"the model has no tensor {name!r}", remedy=suggest(name, model.tensors))
    if not tensor.is_float:
        raise InputError(f"{name!r} is not floating-point, so it has no gradient")
    return name, tensor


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
    node = output.node
    while node is not None and node.op_type in (*_REARRANGING, "Log"):
        if node.op_type == "Cast" and not node.input.is_float:
            break
        after.append(node)
        node = node.input.node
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
