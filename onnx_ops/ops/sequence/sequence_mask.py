"""sequence_mask."""

import numpy as np

from onnx_ops.errors import GraphError
from onnx_ops.graph import Tensor, arange, guarded, op
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.framework.sampling import Draw
from onnx_ops.ops.ragged import ragged, ragged_numpy


@operator(inputs={"lengths": "int64[...]"}, outputs={"out": "int64[...,L]"})
def sequence_mask(lengths: Array, *, maxlen: int = -1) -> Array:
    """`out[..., j]` is 1 where `j < lengths[...]`, and otherwise 0.

    The last axis has `maxlen` places, or with -1 as many as the greatest length. A smaller
    `maxlen` cuts the mask off.
    """
    ragged_numpy.checked_lengths(lengths.ravel())
    return np.arange(lengths.max(initial=0) if maxlen == -1 else maxlen) < lengths[..., None]


@sequence_mask.graph
def _graph(lengths: Tensor, maxlen: int) -> Tensor:
    count = ragged.longest(lengths.reshape(op.Size(lengths))) if maxlen == -1 else maxlen
    return (arange(count) < lengths[..., None]).astype(np.int64)


@sequence_mask.guards
def _check(lengths: Tensor, maxlen: int) -> dict[str, Tensor]:
    if maxlen < 1 and maxlen != -1:
        raise GraphError(f"maxlen must be -1 or positive, not {maxlen}")
    return {"lengths": guarded(lengths, lengths < 0, "lengths must not be negative")}


@sequence_mask.sampler
def _sample(draw: Draw) -> dict[str, Array]:
    shape = [draw.sizes[f"dim_{axis}"] for axis in range(draw.counts["..."])]
    return {"lengths": draw.rng.integers(0, 6, shape)}
