"""ONNX's lists of tensors, which exporters use for `split`, `unbind` and appending in loops."""

from onnx_ops.autodiff.cotangents import zeros
from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.graph import Node, Tensor, loop, op, zeros_like


@vjp("SequenceConstruct")
def construct(node: Node, g: Tensor) -> Gradients:
    return [op.SequenceAt(g, index) for index in range(len(node.inputs))]


@vjp("SequenceInsert")
def insert(node: Node, g: Tensor) -> Gradients:
    position = node.optional(2)
    if position is None:
        return op.SequenceErase(g), op.SequenceAt(g, -1)
    position = _from_start(position, node.input)
    return op.SequenceErase(g, position), op.SequenceAt(g, position)


@vjp("SequenceErase")
def erase(node: Node, g: Tensor) -> Tensor:
    position = node.optional(1)
    gone = zeros_like(op.SequenceAt(node.input, -1 if position is None else position))
    return op.SequenceInsert(
        g, gone, None if position is None else _from_start(position, node.input)
    )


@vjp("SequenceAt")
def at(node: Node, g: Tensor) -> Tensor:
    items, position = node.operands
    position = _from_start(position, items)
    return op.SequenceInsert(op.SequenceErase(zeros(items), position), g, position)


def _from_start(position: Tensor, items: Tensor) -> Tensor:
    length = op.SequenceLength(items).astype(position.dtype)
    return op.Where(position < 0, position + length, position)


@vjp("SplitToSequence")
def split(node: Node, g: Tensor) -> Tensor:
    dropped_axis = node.optional(1) is None and not node.attr("keepdims")
    return op.ConcatFromSequence(g, axis=node.attr("axis"), new_axis=int(dropped_axis))


@vjp("ConcatFromSequence")
def concat(node: Node, g: Tensor) -> Tensor:
    items, axis = node.input, node.attr("axis")
    if node.attr("new_axis"):
        return op.SplitToSequence(g, axis=axis, keepdims=0)

    def length(index: Tensor) -> Tensor:
        return op.Gather(op.Shape(op.SequenceAt(items, index)), axis)

    (lengths,) = loop(length, op.SequenceLength(items), [])
    return op.SplitToSequence(g, lengths, axis=axis)
