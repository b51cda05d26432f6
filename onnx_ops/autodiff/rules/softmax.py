"""Softmax and its logarithm."""

from onnx_ops.autodiff.fusion import can_fuse, fused_gradient
from onnx_ops.autodiff.registry import vjp
from onnx_ops.autodiff.rules._pointwise import above
from onnx_ops.graph import Node, Tensor, op


@vjp("Softmax")
def softmax(node: Node, g: Tensor) -> Tensor:
    y, axis = node.output, node.attr("axis")

    def centred(g: Tensor, y: Tensor) -> Tensor:
        # A fully masked row is NaN. Models replace it afterwards, and it must not spread from here.
        y = above(y, 0.0, node)
        return y * (g - (g * y).sum(axis, keepdims=True))

    if can_fuse(g, y) and axis in (-1, y.rank - 1):
        return fused_gradient("SoftmaxGrad", centred, g, [y])[0]
    return centred(g, y)


@vjp("LogSoftmax")
def log_softmax(node: Node, g: Tensor) -> Tensor:
    axis = node.attr("axis")

    def centred(g: Tensor, y: Tensor) -> Tensor:
        return g - op.Exp(y) * g.sum(axis, keepdims=True)

    return fused_gradient("LogSoftmaxGrad", centred, g, [node.output], axis=axis)[0]
