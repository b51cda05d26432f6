"""sequence_unpad and its gradient."""

import math
from collections.abc import Iterator

import numpy as np

from onnx_ops.errors import GraphError
from onnx_ops.graph import Tensor, fails_if, op, vector
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.framework.sampling import Draw
from onnx_ops.ops.ragged import ragged, ragged_numpy


@operator(
    inputs={"x": "number[B,T,...]", "lengths": "int64[B]"},
    outputs={"out": "number[N,...row]", "offsets": "int64[B+1]"},
)
def sequence_unpad(x: Array, lengths: Array) -> tuple[Array, Array]:
    """Join `x[b, :lengths[b]]` into a ragged batch. A rank-2 `x` gives `[N,1]`, not `[N]`.

    Differences from Paddle: all lengths may be 0, and a negative length is refused.
    """
    offsets = ragged_numpy.offsets_of(ragged_numpy.checked_lengths(lengths, x.shape[1]))
    return ragged_numpy.unpad(np.atleast_3d(x), offsets), offsets


@sequence_unpad.gradient
def sequence_unpad_grad(x: Array, out_grad: Array, offsets: Array) -> Array:
    """`out_grad`, padded with zeros to the shape of `x`. The values of `x` are not read."""
    rows = out_grad.reshape(len(out_grad), math.prod(x.shape[2:]))
    return ragged_numpy.pad(rows, offsets, x.shape[1]).reshape(x.shape)


@sequence_unpad.graph
def _graph(x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    offsets = ragged.offsets_of(lengths)
    rows = ragged.unpad(x, offsets)
    return rows if x.rank > 2 else rows.unsqueeze(1), offsets


@sequence_unpad_grad.graph
def _grad_graph(x: Tensor, out_grad: Tensor, offsets: Tensor) -> Tensor:
    rows = out_grad if x.rank > 2 else out_grad.squeeze(1)
    return assume_shape(ragged.pad(rows, offsets, x.size(1)), x.shape)


@sequence_unpad.guards
def _check_lengths(x: Tensor, lengths: Tensor) -> dict[str, Tensor]:
    return {"lengths": ragged.checked_lengths(lengths, x.size(1))}


@sequence_unpad_grad.guards
def _check_grad_shapes(x: Tensor, out_grad: Tensor, offsets: Tensor) -> Iterator[Tensor]:
    row = x.sizes()[2:] or [1]
    message = "the rows of out_grad must have the shape of the rows of x"
    if out_grad.rank != 1 + len(row):
        raise GraphError(message)
    yield fails_if(~op.Equal(vector(*out_grad.sizes()[1:]), vector(*row)), message)
    yield fails_if(ragged.lengths_of(offsets) > x.size(1), "a sequence is too long for x")


@sequence_unpad_grad.guards
def _check_grad_offsets(out_grad: Tensor, offsets: Tensor) -> dict[str, Tensor]:
    return {"offsets": ragged.checked_offsets(offsets, out_grad.size(0))}


@sequence_unpad.sampler
def _sample(draw: Draw) -> dict[str, Array]:
    return {"lengths": draw.rng.integers(0, draw.sizes["T"] + 1, draw.sizes["B"])}
