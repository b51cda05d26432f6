"""Matrix products. Transposes are left to Gemm's flags, or to onnxruntime's fusion."""

from onnx_ops.autodiff.broadcasting import unbroadcast
from onnx_ops.autodiff.products import rows, summed_outer, transposed_product
from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.graph import Node, Tensor, op, reshape_like


@vjp("MatMul")
def matmul(node: Node, g: Tensor) -> Gradients:
    left, right = a, b = node.operands
    if b.rank == 1:
        b, g = b.unsqueeze(1), g.unsqueeze(-1)
    if b.rank == 2:
        # One product over all rows, in place of one for each batch and a sum.
        for_a = op.Gemm(rows(g), b, transB=1)
        for_b = summed_outer(a, g)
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
    if not flip_a and alpha == 1:
        for_b = summed_outer(g, a) if flip_b else summed_outer(a, g)
    elif flip_b:
        for_b = op.Gemm(g, a, transA=1, transB=flip_a, alpha=alpha)
    else:
        for_b = op.Gemm(a, g, transA=1 - flip_a, alpha=alpha)
    for_bias = [unbroadcast(g if beta == 1 else g * beta, c) for c in bias]
    return for_a, for_b, *for_bias
