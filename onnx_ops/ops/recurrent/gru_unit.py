"""gru_unit and its gradient. The arithmetic reads the same for arrays and for tensors."""

from typing import Literal, TypeVar

import numpy as np

from onnx_ops.graph import Tensor, op
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator

Activation = Literal["identity", "sigmoid", "tanh", "relu"]
Values = TypeVar("Values", Array, Tensor)


def activate(name: Activation, x: Values) -> Values:
    if name == "identity":
        return x
    if isinstance(x, Tensor):
        return {"sigmoid": op.Sigmoid, "tanh": op.Tanh, "relu": op.Relu}[name](x)
    if name == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -x)))
    return np.asarray(np.tanh(x) if name == "tanh" else np.maximum(x, 0))


def times_slope(name: Activation, y: Values, factor: Values) -> Values:
    """`factor` times the activation's derivative, which is read off its result `y`."""
    if name == "identity":
        return factor
    if name == "relu":
        slope = (y > 0).astype(y.dtype)
    else:
        slope = y * (1 - y) if name == "sigmoid" else 1 - y * y
    product: Values = factor * slope
    return product


def split_weight(weight: Values) -> tuple[Values, Values]:
    """The gates' `[D,2D]` and the candidate's `[D,D]`, which lie one after the other in memory."""
    size = weight.size(0) if isinstance(weight, Tensor) else len(weight)
    rows = weight.reshape(3 * size, size)
    return rows[: 2 * size].reshape(size, 2 * size), rows[2 * size :].reshape(size, size)


@operator(
    inputs={
        "input": "float[B,3*D]",
        "hidden_prev": "float[B,D]",
        "weight": "float[D,3*D]",
        "bias": "float[1,3*D]",
    },
    outputs={"hidden": "float[B,D]", "gate": "float[B,3*D]", "reset_hidden_prev": "float[B,D]"},
)
def gru_unit(
    input: Array,
    hidden_prev: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    origin_mode: bool = False,
) -> tuple[Array, Array, Array]:
    """One GRU step on an `input` that is already projected: update, reset and candidate columns.

    `weight` holds two buffers, not column slices: the gates' `[D,2D]`, then the candidate's
    `[D,D]`. The reset gate applies before the candidate's product. The new state is
    `u * candidate + (1 - u) * hidden_prev`; `origin_mode` swaps `u` and `1 - u`. `gate` holds the
    three activated values.
    """
    gate_weight, candidate_weight = split_weight(weight)
    gates, candidate = np.split(input if bias is None else input + bias, [2 * len(weight)], axis=1)
    update, reset = np.split(
        activate(gate_activation, gates + hidden_prev @ gate_weight), 2, axis=1
    )
    reset_hidden_prev = reset * hidden_prev
    candidate = activate(activation, candidate + reset_hidden_prev @ candidate_weight)
    share = 1 - update if origin_mode else update
    hidden = share * candidate + (1 - share) * hidden_prev
    return hidden, np.hstack([update, reset, candidate]), reset_hidden_prev


@gru_unit.gradient
def gru_unit_grad(
    input: Array,
    hidden_prev: Array,
    weight: Array,
    bias: Array | None,
    gate: Array,
    reset_hidden_prev: Array,
    hidden_grad: Array,
    *,
    activation: Activation,
    gate_activation: Activation,
    origin_mode: bool,
) -> tuple[Array, Array, Array, Array]:
    """The gradients of `gru_unit` for a cotangent on `hidden`. `input` and `bias` are not read."""
    gate_weight, candidate_weight = split_weight(weight)
    update, reset, candidate = np.split(gate, 3, axis=1)
    share = 1 - update if origin_mode else update
    gap = hidden_prev - candidate if origin_mode else candidate - hidden_prev
    d_update = times_slope(gate_activation, update, hidden_grad * gap)
    d_candidate = times_slope(activation, candidate, hidden_grad * share)
    d_product = d_candidate @ candidate_weight.T
    d_gates = np.hstack([d_update, times_slope(gate_activation, reset, d_product * hidden_prev)])
    input_grad = np.hstack([d_gates, d_candidate])
    hidden_prev_grad = hidden_grad * (1 - share) + d_product * reset + d_gates @ gate_weight.T
    buffers = [(hidden_prev.T @ d_gates).ravel(), (reset_hidden_prev.T @ d_candidate).ravel()]
    weight_grad = np.concatenate(buffers).reshape(weight.shape)
    return input_grad, hidden_prev_grad, weight_grad, input_grad.sum(0, keepdims=True)


def _parts(x: Tensor, count: int, like: Tensor) -> list[Tensor]:
    return [assume_shape(part, like.shape) for part in op.Split.all(x, axis=1, num_outputs=count)]


@gru_unit.graph
def _graph(
    input: Tensor,
    hidden_prev: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    gate_activation: Activation,
    origin_mode: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    gate_weight, candidate_weight = split_weight(weight)
    projected, cut = input if bias is None else input + bias, 2 * hidden_prev.size(1)
    gates = activate(gate_activation, op.Gemm(hidden_prev, gate_weight, projected[:, :cut]))
    update, reset = _parts(gates, 2, hidden_prev)
    reset_hidden_prev = reset * hidden_prev
    candidate = op.Gemm(reset_hidden_prev, candidate_weight, projected[:, cut:])
    candidate = assume_shape(activate(activation, candidate), hidden_prev.shape)
    kept, taken = (candidate, hidden_prev) if origin_mode else (hidden_prev, candidate)
    gate = assume_shape(op.Concat(gates, candidate, axis=1), input.shape)
    return kept + update * (taken - kept), gate, reset_hidden_prev


@gru_unit_grad.graph
def _grad_graph(
    hidden_prev: Tensor,
    weight: Tensor,
    gate: Tensor,
    reset_hidden_prev: Tensor,
    hidden_grad: Tensor,
    activation: Activation,
    gate_activation: Activation,
    origin_mode: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    gate_weight, candidate_weight = split_weight(weight)
    update, reset, candidate = _parts(gate, 3, hidden_prev)
    to_taken = hidden_grad * update
    to_kept = hidden_grad - to_taken
    to_candidate, to_prev = (to_kept, to_taken) if origin_mode else (to_taken, to_kept)
    gap = hidden_prev - candidate if origin_mode else candidate - hidden_prev
    d_update = times_slope(gate_activation, update, hidden_grad * gap)
    d_candidate = times_slope(activation, candidate, to_candidate)
    d_product = op.Gemm(d_candidate, candidate_weight, transB=1)
    d_reset = times_slope(gate_activation, reset, d_product * hidden_prev)
    d_gates = op.Concat(d_update, d_reset, axis=1)
    input_grad = op.Concat(d_gates, d_candidate, axis=1)
    hidden_prev_grad = op.Gemm(d_gates, gate_weight, to_prev + d_product * reset, transB=1)
    size = hidden_prev.size(1)
    buffers = op.Concat(
        op.Gemm(hidden_prev, d_gates, transA=1).reshape(2 * size, size),
        op.Gemm(reset_hidden_prev, d_candidate, transA=1),
        axis=0,
    )
    weight_grad = buffers.reshape(*weight.sizes())
    return input_grad, hidden_prev_grad, weight_grad, input_grad.sum(0, keepdims=True)
