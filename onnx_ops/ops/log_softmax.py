"""log_softmax and its gradient."""

import numpy as np

from onnx_ops.errors import GraphError
from onnx_ops.graph import Tensor, op
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.framework.sampling import Draw


@operator(inputs={"x": "float[...]"}, outputs={"out": "float[...]"})
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    """The logarithm of the softmax along `axis`. A 0-D input gives 0.

    Differences from Paddle: Paddle clamps `x - max(x)` at -64. Here nothing is clamped, so
    `[0, -100, -inf]` gives `[0, -100, -inf]`.
    """
    values = np.atleast_1d(x)
    with np.errstate(invalid="ignore", divide="ignore"):
        shifted = values - values.max(axis, keepdims=True, initial=-np.inf)
        out: Array = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    return out.reshape(x.shape)


@log_softmax.gradient
def log_softmax_grad(out: Array, out_grad: Array, *, axis: int) -> Array:
    """The gradient of `log_softmax`, from its output."""
    total = out_grad.sum(axis, keepdims=True) if out.ndim else out_grad
    x_grad: Array = out_grad - np.exp(out) * total
    return x_grad


@log_softmax.graph
def log_softmax_nodes(x: Tensor, axis: int) -> Tensor:
    if not x.rank:
        return x - x
    if x.dtype == np.float32:
        return op.LogSoftmax(x, axis=axis)
    # onnxruntime's float64 kernel gives finite nonsense beside a NaN.
    shifted = x - x.max(axis, keepdims=True)
    return shifted - op.Log(op.Exp(shifted).sum(axis, keepdims=True))


@log_softmax_grad.graph
def _grad_graph(out: Tensor, out_grad: Tensor, axis: int) -> Tensor:
    total = out_grad.sum(axis, keepdims=True) if out.rank else out_grad
    return out_grad - op.Exp(out) * total


@log_softmax.guards
def _check_axis(x: Tensor, axis: int) -> None:
    if not -max(x.rank, 1) <= axis < max(x.rank, 1):
        raise GraphError(f"axis {axis} is out of range for rank {x.rank}")


@log_softmax_grad.guards
def _check_grad_axis(out: Tensor, axis: int) -> None:
    _check_axis(out, axis)


@log_softmax.sampler
def _sample(draw: Draw, axis: int) -> dict[str, Array]:
    if axis not in (0, -1):
        draw.counts["..."] = max(draw.counts["..."], min(max(axis + 1, -axis), 8))
    return {}
