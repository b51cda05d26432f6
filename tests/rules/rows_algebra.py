"""Einsum, Det and Fourier transforms."""

import numpy as np

from tests.rules.rows import row, sized, values


def einsum(equation, *shapes):
    return row("Einsum", *(values(*s, seed=i) for i, s in enumerate(shapes)), equation=equation)


def singular(size):
    matrix = values(size, size, low=-1, high=1)
    matrix[-1] = matrix[0]
    return matrix


REAL, COMPLEX = sized(values(2, 6, 1)), sized(values(2, 5, 2))

ROWS = [
    einsum("ij,jk->ik", (2, 3), (3, 4)),
    einsum("b k, a k", (2, 3), (4, 3)),
    einsum("aB,Bc", (2, 3), (3, 4)),
    einsum("ij->", (2, 3)),
    einsum("->", ()),
    einsum("i,->i", (3,), ()),
    einsum("ij,k->i", (2, 3), (4,)),
    einsum("ii", (3, 3)),
    einsum("iji,j->i", (3, 2, 3), (2,)),
    einsum("...ii->...i", (2, 3, 3)),
    einsum("...ij,...jk", (2, 1, 2, 3), (1, 3, 3, 2)),
    einsum("i...j,j->...i", (2, 3, 4), (4,)),
    einsum("ij,jk,kl->li", (2, 3), (3, 4), (4, 2)),
    einsum("bi,bi->b", (2, 1), (1, 3)),
    einsum("bi,bi->b", (2, 3), (2, 1)),
    row("Det", values(1, 1)),
    row("Det", values(2, 1, 3, 3)),
    row("Det", singular(3)),
    row("Det", np.zeros((2, 2), np.float32)),
    row("Det", values(2, 7, 7, low=-1, high=1)),
    row("Det", singular(8)),
    row("DFT", values(2, 6, 1)),
    row("DFT", COMPLEX, 8, inverse=1),
    row("DFT", REAL, 5, onesided=1),
    row("DFT", values(2, 3, 4, 2), np.int64(3), np.int64(-3), opset=20),
    row("DFT", values(2, 3, 4, 1), opset=20, inverse=1),
    row("DFT", REAL, 8, 1, opset=20, onesided=1),
    *(row("DFT", COMPLEX, n, opset=20, onesided=1, inverse=1) for n in (None, 9, 6, 12)),
    row("STFT", values(2, 11, 1), 3, values(4)),
    row("STFT", values(2, 11, 1), np.int64(2), None, np.int64(5), opset=20, onesided=0),
    row("STFT", values(2, 9, 2), 2, values(4), 4, onesided=0),
    row("MelWeightMatrix", 4, 16, 8192, np.float32(300), np.float32(3900)).but(twice=False),
]
