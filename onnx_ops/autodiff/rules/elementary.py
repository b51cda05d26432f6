"""Powers, logarithms, trigonometry and the other functions of a calculator."""

import math

import numpy as np

from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.autodiff.rules._pointwise import indicator, ratio_or_zero, ratio_unless_unused
from onnx_ops.autodiff.walk import wanted
from onnx_ops.graph import Node, Tensor, op


@vjp("Abs")
def absolute(node: Node, g: Tensor) -> Tensor:
    return g * op.Sign(node.input)


@vjp("Reciprocal")
def reciprocal(node: Node, g: Tensor) -> Tensor:
    return -ratio_unless_unused(ratio_unless_unused(g, node.input), node.input)


@vjp("Sqrt")
def sqrt(node: Node, g: Tensor) -> Tensor:
    return ratio_or_zero(g, node.output * 2)


@vjp("Exp")
def exp(node: Node, g: Tensor) -> Tensor:
    # An overflow that nothing depends on, as in 1 / (1 + exp(x)), must not make 0 * inf.
    return g * op.Clip(node.output, None, np.finfo(g.dtype).max)


@vjp("Log")
def log(node: Node, g: Tensor) -> Tensor:
    return ratio_unless_unused(g, node.input)


@vjp("Pow", broadcasts=True)
def power(node: Node, g: Tensor) -> Gradients:
    x, exponent = node.operands
    if not wanted(exponent) and exponent.constant is not None and exponent.constant.size == 1:
        # onnxruntime's general Pow is 15 times as slow as a product.
        match exponent.constant.item():
            case 1:
                return g
            case 2:
                return (g + g) * x
            case 3:
                return g * (x * x * 3)
    y, p = node.output, exponent.astype(x.dtype)
    # Where the slope is not finite, a base of 1 keeps NaN out of second derivatives too.
    regular = _is_finite(x ** (p - 1)) | (~_is_finite(y) & ~op.Equal(g, 0))
    base_grad = g * indicator(regular, g) * p * op.Where(regular, x, 1) ** (p - 1)
    if not wanted(exponent):
        return base_grad
    positive = x > 0
    exponent_grad = g * op.Where(positive, y, 0) * op.Log(op.Where(positive, x, 1))
    return base_grad, exponent_grad.astype(exponent.dtype)


def _is_finite(x: Tensor) -> Tensor:
    return abs(x) < math.inf


@vjp("Mod", broadcasts=True)
def modulo(node: Node, g: Tensor) -> Gradients:
    a, b = node.operands
    quotient = op.Round((a - node.output) / b)
    return g, -g * op.Where(_is_finite(quotient), quotient, 0)


@vjp("Mean", broadcasts=True)
def mean(node: Node, g: Tensor) -> Gradients:
    return [g / len(node.inputs)] * len(node.inputs)


@vjp("Erf")
def erf(node: Node, g: Tensor) -> Tensor:
    x = node.input
    return g * op.Exp(math.log(2 / math.sqrt(math.pi)) - x * x)


@vjp("Sin")
def sin(node: Node, g: Tensor) -> Tensor:
    return g * op.Cos(node.input)


@vjp("Cos")
def cos(node: Node, g: Tensor) -> Tensor:
    return -g * op.Sin(node.input)


@vjp("Tan")
def tan(node: Node, g: Tensor) -> Tensor:
    return g * (1 + node.output * node.output)


@vjp("Asin", "Acos")
def arcsine(node: Node, g: Tensor) -> Tensor:
    x = node.input
    return ratio_or_zero(g if node.op_type == "Asin" else -g, op.Sqrt((1 - x) * (1 + x)))


@vjp("Atan")
def arctangent(node: Node, g: Tensor) -> Tensor:
    return g / (1 + node.input * node.input)


@vjp("Sinh")
def sinh(node: Node, g: Tensor) -> Tensor:
    # Cosh and Sinh have no CUDA kernel.
    return g * (op.Exp(node.input) + op.Exp(-node.input)) / 2


@vjp("Cosh")
def cosh(node: Node, g: Tensor) -> Tensor:
    return g * op.Tanh(node.input) * node.output


@vjp("Tanh")
def tanh(node: Node, g: Tensor) -> Tensor:
    return g * (1 - node.output * node.output)


@vjp("Asinh")
def asinh(node: Node, g: Tensor) -> Tensor:
    return g / op.Sqrt(node.input * node.input + 1)


@vjp("Acosh")
def acosh(node: Node, g: Tensor) -> Tensor:
    return ratio_or_zero(g, op.Sqrt((node.input - 1) * (node.input + 1)))


@vjp("Atanh")
def atanh(node: Node, g: Tensor) -> Tensor:
    return ratio_unless_unused(g, (1 - node.input) * (1 + node.input))
