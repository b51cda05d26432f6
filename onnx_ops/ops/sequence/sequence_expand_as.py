"""sequence_expand_as and its gradient."""

import numpy as np

from onnx_ops.graph import Tensor
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.framework.sampling import Draw
from onnx_ops.ops.ragged import ragged, ragged_hooks, ragged_numpy


@operator(
    inputs={"x": "number[B,...]", "ref_offsets": "int64[B+1]"}, outputs={"out": "number[N,...]"}
)
def sequence_expand_as(x: Array, ref_offsets: Array) -> Array:
    """Repeat row `i` as often as reference sequence `i` is long, which may be never.

    The output's offsets are `ref_offsets`. `x` has a rank of at least 2.
    """
    lengths = np.diff(ragged_numpy.checked_offsets(ref_offsets, name="ref_offsets"))
    return np.repeat(x, lengths, axis=0)


@sequence_expand_as.gradient
def sequence_expand_as_grad(ref_offsets: Array, out_grad: Array) -> Array:
    """The gradient of `sequence_expand_as`: the sum over each row's copies."""
    offsets = ragged_numpy.checked_offsets(ref_offsets, len(out_grad), "ref_offsets")
    return ragged_numpy.segment_sum(out_grad, offsets)


@sequence_expand_as.graph
def _graph(x: Tensor, ref_offsets: Tensor) -> Tensor:
    return x[ragged.sequence_ids(ref_offsets)]


@sequence_expand_as_grad.graph
def _grad_graph(ref_offsets: Tensor, out_grad: Tensor) -> Tensor:
    return ragged.segment_sum(out_grad, ref_offsets)


sequence_expand_as.guards(ragged_hooks.check_row_rank)


@sequence_expand_as.guards
def _check(ref_offsets: Tensor) -> dict[str, Tensor]:
    return {"ref_offsets": ragged.checked_offsets(ref_offsets, name="ref_offsets")}


@sequence_expand_as_grad.guards
def _check_grad(ref_offsets: Tensor, out_grad: Tensor) -> dict[str, Tensor]:
    return {"ref_offsets": ragged.checked_offsets(ref_offsets, out_grad.size(0), "ref_offsets")}


@sequence_expand_as.sampler
def _sample(draw: Draw) -> dict[str, Array]:
    return {"ref_offsets": draw.offsets(draw.sizes["B"], 2 * draw.sizes["B"])}
