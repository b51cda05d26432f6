"""sequence_pad and its gradient."""

import numpy as np

from onnx_ops.errors import GraphError, InputError
from onnx_ops.graph import Tensor, guarded
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.framework.sampling import Draw
from onnx_ops.ops.ragged import ragged, ragged_hooks, ragged_numpy

_TOO_LONG = "a sequence is too long for padded_length"


@operator(
    inputs={"x": "number[N,...]", "offsets": "int64[B+1]"},
    outputs={"out": "number[B,P,...]", "lengths": "int64[B]"},
)
def sequence_pad(
    x: Array, offsets: Array, *, pad_value: float = 0.0, padded_length: int = -1
) -> tuple[Array, Array]:
    """Pad every sequence with `pad_value` to `padded_length` rows, or with -1 to the longest.

    A longer sequence is an error. `x` has a rank of at least 2.

    Differences from Paddle: a batch with no rows works.
    """
    lengths = np.diff(ragged_numpy.checked_offsets(offsets, len(x)))
    length = lengths.max(initial=0) if padded_length == -1 else padded_length
    if np.any(lengths > length):
        raise InputError(_TOO_LONG)
    return ragged_numpy.pad(x, offsets, length, pad_value), lengths


@sequence_pad.gradient
def sequence_pad_grad(offsets: Array, out_grad: Array) -> Array:
    """The gradient of `sequence_pad`: the cotangent without its padding."""
    return ragged_numpy.unpad(out_grad, ragged_numpy.checked_offsets(offsets))


@sequence_pad.graph
def _graph(
    x: Tensor, offsets: Tensor, pad_value: float, padded_length: int
) -> tuple[Tensor, Tensor]:
    lengths = ragged.lengths_of(offsets)
    length = ragged.longest(lengths) if padded_length == -1 else padded_length
    return ragged.pad(x, offsets, length, pad_value), lengths


@sequence_pad_grad.graph
def _grad_graph(offsets: Tensor, out_grad: Tensor) -> Tensor:
    return ragged.unpad(out_grad, offsets)


sequence_pad.guards(ragged_hooks.check_row_rank)
sequence_pad.guards(ragged_hooks.check_offsets)


@sequence_pad.guards
def _check_length(offsets: Tensor, padded_length: int) -> dict[str, Tensor]:
    if padded_length < -1:
        raise GraphError(f"padded_length must be -1 or a length, not {padded_length}")
    if padded_length == -1:
        return {}
    too_long = ragged.lengths_of(offsets) > padded_length
    return {"offsets": guarded(offsets, too_long, _TOO_LONG)}


@sequence_pad_grad.guards
def _check_grad(offsets: Tensor, out_grad: Tensor) -> dict[str, Tensor]:
    offsets = ragged.checked_offsets(offsets)
    too_long = ragged.lengths_of(offsets) > out_grad.size(1)
    return {"offsets": guarded(offsets, too_long, "a sequence is too long for out_grad")}


@sequence_pad.sampler
def _sample(draw: Draw, padded_length: int) -> dict[str, Array]:
    longest = draw.sizes["N"] if padded_length < 0 else padded_length
    lengths = draw.rng.integers(0, longest, draw.sizes["B"], endpoint=True)
    draw.sizes["N"] = int(lengths.sum())
    return {"offsets": ragged_numpy.offsets_of(lengths)}
