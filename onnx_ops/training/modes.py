"""What Dropout and BatchNormalization do in a training step, and in evaluation."""

import numpy as np

from onnx_ops.graph.builder import op
from onnx_ops.graph.helpers import full
from onnx_ops.graph.nodes import Node, Tensor


def is_batch_norm(node: Node) -> bool:
    return (node.domain, node.op_type) == ("", "BatchNormalization")


def _drops_out(node: Node) -> bool:
    return (node.domain, node.op_type) == ("", "Dropout") and node.is_random


def in_training(node: Node) -> list[Tensor] | None:
    """The node's outputs as the file asks for them."""
    if _drops_out(node):
        # onnxruntime removes a Dropout whose mask nothing reads, also in training mode.
        return [op.Where(node.outputs[1], node.output, 0.0)]
    return None


def in_evaluation(node: Node) -> list[Tensor] | None:
    """The node's outputs without dropout, and with the stored statistics."""
    if _drops_out(node):
        return [node.input, full(op.Shape(node.input), True, np.bool_)]
    if is_batch_norm(node) and node.attr("training_mode"):
        y = op.BatchNormalization(*node.inputs, epsilon=node.attr("epsilon"))
        return [y, *node.operands[3:]]
    return None


def normalised_by_batch(node: Node) -> tuple[Tensor, Tensor, Tensor]:
    """A BatchNormalization's output by the batch's statistics, their mean and unbiased variance.

    The node's own training mode would write over the stored statistics, and CUDA cannot load it.
    """
    x, scale, bias, stored, _ = node.operands
    axes = [0, *range(2, x.rank)]
    centre = x.mean(axes, keepdims=True)
    squares, count = op.ReduceSumSquare(x - centre, axes, keepdims=0), op.Size(x) // x.size(1)
    mean, biased, unbiased = (
        statistic.astype(stored.dtype)
        for statistic in (
            centre.squeeze(*axes),
            squares / count.astype(x.dtype),
            squares / op.Max(count.astype(x.dtype) - 1, 1.0),
        )
    )
    y = op.BatchNormalization(x, scale, bias, mean, biased, epsilon=node.attr("epsilon"))
    return y, mean, unbiased
