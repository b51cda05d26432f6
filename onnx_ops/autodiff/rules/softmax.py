"""Softmax and its logarithm."""

from onnx_ops.autodiff.registry import vjp
from onnx_ops.autodiff.rules._pointwise import above
from onnx_ops.graph import Node, Tensor, op


@vjp("Softmax")
def softmax(node: Node, g: Tensor) -> Tensor:
    # A fully masked row is NaN. Models replace it afterwards, and it must not spread from here.
    y = above(node.output, 0.0, node)
    return y * (g - (g * y).sum(node.attr("axis"), keepdims=True))


@vjp("LogSoftmax")
def log_softmax(node: Node, g: Tensor) -> Tensor:
    return g - op.Exp(node.output) * g.sum(node.attr("axis"), keepdims=True)
