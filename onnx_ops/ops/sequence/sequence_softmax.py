"""sequence_softmax and its gradient."""

import numpy as np

from onnx_ops.errors import GraphError
from onnx_ops.graph import Tensor, as_tensor, cond, guarded, op, reshape_like
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.framework.sampling import Draw
from onnx_ops.ops.ragged import ragged, ragged_hooks, ragged_numpy


@operator(inputs={"x": "float[N,...]", "offsets": "int64[B+1]"})
def sequence_softmax(x: Array, offsets: Array) -> Array:
    """The softmax within each sequence. `x` has the shape `[N]` or `[N,1]`.

    Differences from Paddle: the maximum is subtracted first, so `[100, 99]` does not overflow.
    """
    out = np.empty_like(x)
    with np.errstate(invalid="ignore"):
        for span in ragged_numpy.spans(ragged_numpy.checked_offsets(offsets, len(x))):
            powers = np.exp(x[span] - x[span].max(initial=-np.inf))
            out[span] = powers / powers.sum()
    return out


@sequence_softmax.gradient
def sequence_softmax_grad(offsets: Array, out: Array, out_grad: Array) -> Array:
    """The gradient of `sequence_softmax`, from its output."""
    offsets = ragged_numpy.checked_offsets(offsets, len(out))
    totals = ragged_numpy.segment_sum(out * out_grad, offsets)
    x_grad: Array = out * (out_grad - totals[ragged_numpy.sequence_ids(offsets)])
    return x_grad


@sequence_softmax.graph
def _graph(x: Tensor, offsets: Tensor) -> Tensor:
    values, ids = x.reshape(x.size(0)), ragged.sequence_ids(offsets)

    def shifted() -> Tensor:
        return values - ragged.pick(ragged.segment_max(values, offsets), ids)

    # The maxima take a quarter of the time, and moderate values do not need them.
    powers = op.Exp(cond(abs(values).max() < 30, lambda: values, shifted)[0])
    return reshape_like(powers / ragged.pick(ragged.segment_sum(powers, offsets), ids), x)


@sequence_softmax_grad.graph
def _grad_graph(offsets: Tensor, out: Tensor, out_grad: Tensor) -> Tensor:
    totals = ragged.segment_sum((out * out_grad).reshape(out.size(0)), offsets)
    return out * (out_grad - reshape_like(ragged.pick(totals, ragged.sequence_ids(offsets)), out))


@sequence_softmax.guards
def _check(x: Tensor, offsets: Tensor) -> dict[str, Tensor]:
    demand = "the values must have the shape [N] or [N,1]"
    width = x.size(1) if x.rank == 2 else 1
    if x.rank > 2 or (isinstance(width, int) and width != 1):
        raise GraphError(f"{demand}, not {list(x.shape)}")
    offsets = guarded(offsets, ~op.Equal(as_tensor(width), 1), demand)
    return ragged_hooks.check_offsets(x, offsets)


@sequence_softmax_grad.guards
def _check_grad(out: Tensor, offsets: Tensor) -> dict[str, Tensor]:
    return _check(out, offsets)


@sequence_softmax.sampler
def _sample(draw: Draw) -> dict[str, Array]:
    draw.sizes["dim_0"] = 1
    return ragged_hooks.sample_offsets(draw)
