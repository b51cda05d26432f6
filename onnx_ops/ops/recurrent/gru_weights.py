"""Convert between the weights of `gru` or `gru_unit` and those of ONNX's GRU.

The ONNX node must have `linear_before_reset=0`. Its update gate is that of `origin_mode=True`.
For the other mode the gate's weights are negated, which is right only for a sigmoid gate.
"""

import numpy as np
from numpy.typing import ArrayLike

from onnx_ops.errors import InputError
from onnx_ops.graph.shapes.tensor_info import Array


def gru_weights_to_onnx(
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    projection: ArrayLike | None = None,
    *,
    origin_mode: bool = False,
) -> tuple[Array, Array, Array]:
    """The inputs `W`, `R` and `B` of an ONNX GRU with one direction.

    `projection[I,3D]` is the matrix that makes our `input` from the GRU's `X`. Without it, `W` is
    such that `X` is our `input` itself.
    """
    weight = np.asarray(weight)
    width = len(np.atleast_1d(weight))
    _check_shape("weight", weight, (width, 3 * width))
    bias = np.zeros((1, 3 * width)) if bias is None else np.asarray(bias)
    projection = np.eye(3 * width) if projection is None else np.atleast_1d(projection)
    _check_shape("bias", bias, (1, 3 * width))
    _check_shape("projection", projection, (len(projection), 3 * width))
    gates, candidate = np.split(weight.ravel(), [2 * width * width])
    columns = np.hstack([gates.reshape(width, 2 * width), candidate.reshape(width, width)])
    signs = _signs(width, origin_mode)
    w, r = ((matrix * signs).T[None] for matrix in (projection, columns))
    b = np.hstack([bias * signs, np.zeros_like(bias)])
    return w.astype(weight.dtype), r.astype(weight.dtype), b.astype(weight.dtype)


def gru_weights_from_onnx(
    w: ArrayLike, r: ArrayLike, b: ArrayLike | None = None, *, origin_mode: bool = False
) -> tuple[Array, Array, Array]:
    """`weight`, `bias` and `projection`, from one direction of an ONNX GRU, such as `W[:1]`."""
    w, r = np.atleast_1d(w), np.atleast_1d(r)
    width = r.shape[-1]
    b = np.zeros((1, 6 * width), r.dtype) if b is None else np.asarray(b)
    _check_shape("R", r, (1, 3 * width, width))
    _check_shape("W", w, (1, 3 * width, w.shape[-1]))
    _check_shape("B", b, (1, 6 * width))
    signs = _signs(width, origin_mode)
    gates, candidate = np.hsplit(r[0].T * signs, [2 * width])
    weight = np.concatenate([gates.ravel(), candidate.ravel()]).reshape(width, 3 * width)
    return weight, (b[:, : 3 * width] + b[:, 3 * width :]) * signs, w[0].T * signs


def _signs(width: int, origin_mode: bool) -> Array:
    """1 - sigmoid(z) is sigmoid(-z)."""
    return np.repeat(np.array([1 if origin_mode else -1, 1, 1], np.int8), width)


def _check_shape(name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise InputError(f"{name} must have the shape {list(shape)}, not {list(array.shape)}")
