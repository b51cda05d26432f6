"""Arithmetic with broadcasting."""

from onnx_ops.autodiff.fusion import can_fuse, fused_gradient
from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.autodiff.walk import wanted
from onnx_ops.graph import Node, Tensor
from onnx_ops.graph.shapes.symbols import product

# On fewer values than this for each factor, a kernel for one image at a time gains nothing.
_SMALLEST_IMAGE = 32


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
    if _scales_images(b, a, g):
        return _through_scaling(g, a, b)
    if _scales_images(a, b, g):
        return _through_scaling(g, b, a)[::-1]
    return g * b, g * a


def _scales_images(factors: Tensor, x: Tensor, g: Tensor) -> bool:
    """Whether `factors` has at most one value for each `x[n, c]`, and both have a gradient."""
    if not (can_fuse(g, x, factors) and wanted(x) and wanted(factors)) or x.shape != g.shape:
        return False
    size = product(x.shape[2:])
    is_large = not isinstance(size, int) or size >= _SMALLEST_IMAGE
    return is_large and set(factors.shape[2 - x.rank :]) <= {1}


def _through_scaling(g: Tensor, x: Tensor, factors: Tensor) -> list[Tensor]:
    spatial = range(2, x.rank)

    def both(g: Tensor, x: Tensor, matrix: Tensor) -> list[Tensor]:
        return [g * matrix.unsqueeze(*spatial), (g * x).sum(spatial)]

    matrix = factors.unsqueeze(*range(x.rank - factors.rank)).squeeze(*spatial)
    for_x, for_matrix = fused_gradient("ImageScalingGrad", both, g, [x], matrix)
    return [for_x, for_matrix.unsqueeze(*spatial)]


@vjp("Div", broadcasts=True)
def divide(node: Node, g: Tensor) -> Gradients:
    share = g / node.operands[1]
    return share, -(share * node.output)
