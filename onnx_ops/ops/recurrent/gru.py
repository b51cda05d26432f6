"""gru and its gradient."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnx_ops.graph import Tensor
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.framework.sampling import Draw
from onnx_ops.ops.ragged import ragged_hooks, ragged_numpy
from onnx_ops.ops.recurrent import gru_graph
from onnx_ops.ops.recurrent.gru_unit import Activation, gru_unit, gru_unit_grad


@operator(
    inputs={
        "input": "float[N,3*D]",
        "offsets": "int64[B+1]",
        "weight": "float[D,3*D]",
        "bias": "optional float[1,3*D]",
        "h0": "optional float[B,D]",
    },
    outputs={"hidden": "float[N,D]"},
)
def gru(
    input: Array,
    offsets: Array,
    weight: Array,
    bias: Array | None = None,
    h0: Array | None = None,
    *,
    activation: Activation = "tanh",
    gate_activation: Activation = "sigmoid",
    origin_mode: bool = False,
    is_reverse: bool = False,
) -> Array:
    """`gru_unit` along each sequence, from its row of `h0` or from zeros.

    `input` is already projected. With `is_reverse`, each sequence is read from its last row, and
    the outputs stay in the input's order. Time and memory follow the batch size times the longest
    length.

    Differences from Paddle: the sigmoid's argument is not clamped to [-40, 13].
    """
    cell = {
        "activation": activation,
        "gate_activation": gate_activation,
        "origin_mode": origin_mode,
    }
    offsets = ragged_numpy.checked_offsets(offsets, len(input))
    state = _initial_state(offsets, weight, h0)
    hidden = np.empty((len(input), len(weight)), input.dtype)
    for sequences, rows in _steps(offsets, is_reverse):
        arrays = {"input": input[rows], "hidden_prev": state[sequences], "weight": weight}
        hidden[rows] = gru_unit.reference(arrays | {"bias": bias}, **cell)["hidden"]
        state[sequences] = hidden[rows]
    return hidden


@gru.gradient
def gru_grad(
    input: Array,
    offsets: Array,
    weight: Array,
    bias: Array | None,
    h0: Array | None,
    hidden: Array,
    hidden_grad: Array,
    *,
    is_reverse: bool,
    **cell: Any,
) -> tuple[Array, Array, Array, Array]:
    """The gradients of `gru`. The gates are computed again from `hidden`."""
    offsets = ragged_numpy.checked_offsets(offsets, len(input))
    start = _initial_state(offsets, weight, h0)
    input_grad, weight_grad, carried = map(np.zeros_like, (input, weight, start))
    for step, (sequences, rows) in reversed(list(enumerate(_steps(offsets, is_reverse)))):
        before = hidden[rows + (1 if is_reverse else -1)] if step else start[sequences]
        arrays = {"input": input[rows], "hidden_prev": before, "weight": weight, "bias": bias}
        arrays |= gru_unit.reference(arrays, **cell)
        del arrays["hidden"]
        arrays["hidden_grad"] = hidden_grad[rows] + carried[sequences]
        found = gru_unit_grad.reference(arrays, **cell)
        input_grad[rows], carried[sequences] = found["input_grad"], found["hidden_prev_grad"]
        weight_grad += found["weight_grad"]
    return input_grad, weight_grad, input_grad.sum(0, keepdims=True), carried


def _initial_state(offsets: Array, weight: Array, h0: Array | None) -> Array:
    return np.zeros((len(offsets) - 1, len(weight)), weight.dtype) if h0 is None else h0.copy()


def _steps(offsets: Array, is_reverse: bool) -> Iterator[tuple[Array, Array]]:
    """For each step, the sequences that are still running and the rows that they read."""
    lengths = np.diff(offsets)
    for step in range(lengths.max(initial=0)):
        (running,) = np.nonzero(lengths > step)
        yield running, offsets[running + 1] - 1 - step if is_reverse else offsets[running] + step


gru.graph(gru_graph.forward)
gru_grad.graph(gru_graph.backward)


@gru.guards
@gru_grad.guards
def _check(input: Tensor, offsets: Tensor) -> dict[str, Tensor]:
    return ragged_hooks.check_offsets(input, offsets)


@gru.sampler
def _sample(draw: Draw) -> dict[str, Array]:
    offsets = ragged_hooks.sample_offsets(draw)
    rows, batch, width = (draw.sizes[name] for name in "NBD")
    # Small values, because with unbounded activations the state grows very fast.
    shapes = {"input": (rows, 3 * width), "bias": (1, 3 * width), "h0": (batch, width)}
    values = {name: 0.3 * draw.noise(shape) for name, shape in shapes.items()}
    return (
        offsets | values | {"weight": draw.noise((width, 3 * width)) / (2 * max(width, 1) ** 0.5)}
    )
