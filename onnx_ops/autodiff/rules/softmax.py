"""Softmax and its logarithm."""

import numpy as np

from onnx_ops.autodiff.registry import vjp
from onnx_ops.graph import Node, Tensor, op


@vjp("Softmax")
def softmax(node: Node, g: Tensor) -> Tensor:
    # A fully masked row is NaN, and models replace it afterwards. Both forms turn it into zeros.
    y = node.output
    y = op.ThresholdedRelu(y, alpha=0.0) if y.dtype == np.float32 else op.Where(y > 0, y, 0)
    return y * (g - (g * y).sum(node.attr("axis"), keepdims=True))


@vjp("LogSoftmax")
def log_softmax(node: Node, g: Tensor) -> Tensor:
    return g - op.Exp(node.output) * g.sum(node.attr("axis"), keepdims=True)
