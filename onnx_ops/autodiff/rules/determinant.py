"""Det. Its gradient is the matrix of cofactors, which exists for singular matrices too."""

from onnx_ops.autodiff.registry import vjp
from onnx_ops.autodiff.rules._pointwise import indicator, product_of_others
from onnx_ops.graph import Node, Tensor, arange, cond, loop, op, reshape_like, zeros_like
from onnx_ops.graph.helpers import assume_shape, count_of

# Up to this size, a determinant for each element is faster than a loop.
_SMALL = 6


@vjp("Det")
def determinant(node: Node, g: Tensor) -> Tensor:
    x, size = node.input, node.input.size(-1)
    matrices = x.reshape(count_of(x.sizes()[:-2]), size, size)
    if isinstance(size, int):
        cofactors = (_by_definition if size <= _SMALL else _by_elimination)(matrices)
    else:
        (cofactors,) = cond(
            size <= _SMALL, lambda: _by_definition(matrices), lambda: _by_elimination(matrices)
        )
    return reshape_like(cofactors, x) * g.unsqueeze(-2, -1)


def _identity(a: Tensor) -> Tensor:
    steps = arange(a.size(-1))
    return indicator(op.Equal(steps.unsqueeze(1), steps), a)


def _by_definition(a: Tensor) -> Tensor:
    """Cofactor (i, j) is the determinant of `a` with row i replaced by the j-th unit vector."""
    eye = _identity(a)
    row_i, unit_j = eye[:, None, :, None], eye[None, :, None, :]
    return op.Det(a[:, None, None] * (1 - row_i) + row_i * unit_j)


def _by_elimination(a: Tensor) -> Tensor:
    """Reduce `a` to `left @ a @ right`, with one pivot in each row and column, in cubic time.

    `left` and `right` have determinant 1, and only the largest remaining element is divided by.
    """
    size = a.size(-1)
    eye = op.Expand(_identity(a), op.Shape(a))

    def eliminate(
        _: Tensor, rest: Tensor, left: Tensor, right: Tensor, places: Tensor
    ) -> list[Tensor]:
        free = (1 - places.sum(2, True)) * (1 - places.sum(1, True))
        best = op.ArgMax(op.Flatten(abs(rest) * free + (free - 1)), axis=1)
        place = reshape_like(indicator(op.Equal(best, arange(size * size)), a), a)
        in_row, in_column = place.sum(2, True), place.sum(1, True)
        pivot = (rest * place).sum([1, 2], True)
        divisor = op.Where(op.Equal(pivot, 0), 1, pivot)
        row = (rest * in_row).sum(1, True)
        down = (rest * in_column).sum(2, True) * (1 - in_row) / divisor
        across = row * (1 - in_column) / divisor
        states = (
            rest - down * row - in_row * row * (1 - in_column),
            left - down * (left * in_row).sum(1, True),
            right - (right * in_column).sum(2, True) * across,
            places + place,
        )
        return [assume_shape(state, a.shape) for state in states]

    start = [assume_shape(state, a.shape) for state in (a, eye, eye, zeros_like(a))]
    rest, left, right, places = loop(eliminate, size, start)
    others = product_of_others(
        (rest * places).sum(2, True), lambda v: op.ReduceProd(v, [1]), lambda v: v.sum(1, True)
    )
    cofactors = places * others * op.Det(places).unsqueeze(1, 2)
    return left.swapaxes(1, 2) @ cofactors @ right.swapaxes(1, 2)
