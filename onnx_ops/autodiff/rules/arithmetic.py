"""Arithmetic with broadcasting."""

from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.graph import Node, Tensor


@vjp("Identity")
def identity(node: Node, g: Tensor) -> Tensor:
    return g


@vjp("Neg")
def negate(node: Node, g: Tensor) -> Tensor:
    return -g


@vjp("Add", "Sum", broadcasts=True)
def add(node: Node, g: Tensor) -> Gradients:
    return [g] * len(node.inputs)


@vjp("Sub", broadcasts=True)
def subtract(node: Node, g: Tensor) -> Gradients:
    return g, -g


@vjp("Mul", broadcasts=True)
def multiply(node: Node, g: Tensor) -> Gradients:
    a, b = node.operands
    return g * b, g * a


@vjp("Div", broadcasts=True)
def divide(node: Node, g: Tensor) -> Gradients:
    share = g / node.operands[1]
    return share, -(share * node.output)
