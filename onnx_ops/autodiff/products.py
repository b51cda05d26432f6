"""Sums over many rows, in the forms that onnxruntime computes fastest."""

from onnx_ops.graph import Tensor, full, op

# Gemm's transA flag costs about an eighth of the product. Transposing beforehand is cheaper for an
# operand that is this many times narrower than the other, if it is itself wide.
_NARROWER, _WIDE = 3, 256
# Up to this width, one product of a batch is mostly the cost of transposing.
_THIN = 16


def rows(x: Tensor) -> Tensor:
    """`x` as a matrix that keeps its last axis."""
    return x if x.rank == 2 else op.Flatten(x, axis=x.rank - 1)


def sum_leading(x: Tensor, count: int = 1) -> Tensor:
    """Sum over the first `count` axes. A product with ones is thrice as fast as ReduceSum there."""
    kept = x.shape[count:]
    sizes = [size for size in kept if isinstance(size, int)]
    if not count or len(sizes) < len(kept) or max(sizes, default=0) < _THIN or not x.is_float:
        return x.sum(range(count))
    matrix = op.Flatten(x, axis=count)
    return (full([1, matrix.size(0)], 1, x.dtype) @ matrix).reshape(*sizes)


def summed_outer(a: Tensor, b: Tensor) -> Tensor:
    """The sum of the outer products of the rows of `a` and of `b`."""
    a, b = rows(a), rows(b)
    left, right = a.shape[1], b.shape[1]
    if isinstance(left, int) and isinstance(right, int) and min(left, right) >= _WIDE:
        if left * _NARROWER <= right:
            return _transposed(a) @ b
        if right * _NARROWER <= left:
            return _transposed(op.Flatten(_transposed(b) @ a))
    return op.Gemm(a, b, transA=1)


def _transposed(matrix: Tensor) -> Tensor:
    # The Flatten keeps onnxruntime from turning this back into a flag.
    return op.Flatten(matrix.transpose(1, 0))


def transposed_product(a: Tensor, b: Tensor) -> Tensor:
    """The transpose of each matrix of `a`, times that of `b`."""
    wide, narrow = a.shape[-1], b.shape[-1]
    if isinstance(narrow, int) and narrow <= _THIN and (not isinstance(wide, int) or wide > narrow):
        return (b.swapaxes(-1, -2) @ a).swapaxes(-1, -2)
    return a.swapaxes(-1, -2) @ b
