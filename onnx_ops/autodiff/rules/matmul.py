"""Matrix products. Transposes are left to Gemm's flags, or to onnxruntime's fusion."""

from onnx_ops.autodiff.broadcasting import unbroadcast
from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.graph import Node, Tensor, op, reshape_like


def rows(x: Tensor) -> Tensor:
    """`x` as a matrix that keeps its last axis."""
    return x if x.rank == 2 else op.Flatten(x, axis=x.rank - 1)


def transposed_product(a: Tensor, g: Tensor) -> Tensor:
    """The transpose of `a` times `g`, computed so that the narrower of them is transposed."""
    wide, narrow = a.shape[-1], g.shape[-1]
    if isinstance(narrow, int) and (not isinstance(wide, int) or narrow < wide):
        return (g.swapaxes(-1, -2) @ a).swapaxes(-1, -2)
    return a.swapaxes(-1, -2) @ g


@vjp("MatMul")
def matmul(node: Node, g: Tensor) -> Gradients:
    left, right = a, b = node.operands
    if b.rank == 1:
        b, g = b.unsqueeze(1), g.unsqueeze(-1)
    if b.rank == 2:
        # One product over all rows, in place of one for each batch and a sum.
        for_a = op.Gemm(rows(g), b, transB=1)
        for_b = op.Gemm(rows(a), rows(g), transA=1)
    else:
        if a.rank == 1:
            a, g = a.unsqueeze(0), g.unsqueeze(-2)
        for_a = unbroadcast(g @ b.swapaxes(-1, -2), a)
        for_b = unbroadcast(transposed_product(a, g), b)
    return [
        grad if grad.rank == x.rank else reshape_like(grad, x)
        for grad, x in ((for_a, left), (for_b, right))
    ]


@vjp("Gemm")
def gemm(node: Node, g: Tensor) -> Gradients:
    a, b, *bias = node.operands
    flip_a, flip_b = node.attr("transA"), node.attr("transB")
    alpha, beta = node.attr("alpha"), node.attr("beta")
    if flip_a:
        for_a = op.Gemm(b, g, transA=flip_b, transB=1, alpha=alpha)
    else:
        for_a = op.Gemm(g, b, transB=1 - flip_b, alpha=alpha)
    if flip_b:
        for_b = op.Gemm(g, a, transA=1, transB=flip_a, alpha=alpha)
    else:
        for_b = op.Gemm(a, g, transA=1 - flip_a, alpha=alpha)
    for_bias = [unbroadcast(g if beta == 1 else g * beta, c) for c in bias]
    return for_a, for_b, *for_bias
