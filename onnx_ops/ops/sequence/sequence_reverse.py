"""sequence_reverse and its gradient."""

import numpy as np

from onnx_ops.graph import Tensor, arange
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.ragged import ragged, ragged_hooks, ragged_numpy


@operator(inputs={"x": "number[N,...]", "offsets": "int64[B+1]"})
def sequence_reverse(x: Array, offsets: Array) -> Array:
    """Reverse the rows inside each sequence. `x` has a rank of at least 2."""
    out = np.empty_like(x)
    for span in ragged_numpy.spans(ragged_numpy.checked_offsets(offsets, len(x))):
        out[span] = x[span][::-1]
    return out


@sequence_reverse.gradient
def sequence_reverse_grad(offsets: Array, out_grad: Array) -> Array:
    """The gradient of `sequence_reverse`: the cotangent, reversed."""
    x_grad: Array = sequence_reverse.function(out_grad, offsets)
    return x_grad


@sequence_reverse.graph
def _graph(x: Tensor, offsets: Tensor) -> Tensor:
    first_plus_last = ragged.repeat(offsets[:-1] + offsets[1:] - 1, offsets)
    return x[first_plus_last - arange(x.size(0))]


@sequence_reverse_grad.graph
def _grad_graph(offsets: Tensor, out_grad: Tensor) -> Tensor:
    return _graph(out_grad, offsets)


sequence_reverse.guards(ragged_hooks.check_row_rank)
sequence_reverse.guards(ragged_hooks.check_offsets)
sequence_reverse_grad.guards(ragged_hooks.check_grad_offsets)
sequence_reverse.sampler(ragged_hooks.sample_offsets)
