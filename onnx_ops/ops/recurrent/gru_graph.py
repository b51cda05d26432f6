"""The graphs of `gru` and `gru_grad`: one Scan each, which steps through all sequences at once.

Each step gathers its own rows, so the input is never padded. A sequence that has ended runs on
over arbitrary rows. That is harmless, because in both passes nothing after its end is read.
"""

from collections.abc import Callable

from onnx_ops.graph import Tensor, arange, cond, full, op, scan, vector, zeros_like
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.ops.ragged import ragged
from onnx_ops.ops.recurrent.gru_unit import Activation, activate, split_weight, times_slope


def forward(
    input: Tensor,
    offsets: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    h0: Tensor | None,
    activation: Activation,
    gate_activation: Activation,
    origin_mode: bool,
    is_reverse: bool,
) -> Tensor:
    width = weight.size(0)
    gate_weight, candidate_weight = split_weight(weight)
    start = _initial_state(offsets, weight, h0)

    def step(state: Tensor, rows: Tensor) -> list[Tensor]:
        to_gates, to_candidate = _split(input[rows], bias, vector(2 * width, width))
        gates = activate(gate_activation, op.Gemm(state, gate_weight, to_gates))
        update, reset = op.Split.all(gates, vector(width, width), axis=1)
        candidate = activate(activation, op.Gemm(reset * state, candidate_weight, to_candidate))
        kept, taken = (candidate, state) if origin_mode else (state, candidate)
        return [assume_shape(kept + update * (taken - kept), start.shape)] * 2

    def run() -> list[Tensor]:
        _, states = scan(step, [start], [_rows_by_step(offsets, is_reverse)])
        return [_flat(states)[_places(offsets, is_reverse)]]

    (hidden,) = _unless_empty(input, run, lambda: [full([0, width], 0, input.dtype)])
    return assume_shape(hidden, (input.shape[0], weight.shape[0]))


def backward(
    input: Tensor,
    offsets: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    h0: Tensor | None,
    hidden: Tensor,
    hidden_grad: Tensor,
    activation: Activation,
    gate_activation: Activation,
    origin_mode: bool,
    is_reverse: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Whatever does not depend on the cotangent is computed for all rows before the Scan."""
    width = weight.size(0)
    gate_weight, candidate_weight = split_weight(weight)
    start = _initial_state(offsets, weight, h0)
    before = _previous_states(hidden, start, offsets, is_reverse)
    to_gates, to_candidate = _split(input, bias, vector(2 * width, width))
    gates = activate(gate_activation, op.Gemm(before, gate_weight, to_gates))
    update, reset = op.Split.all(gates, vector(width, width), axis=1)
    reset_before = reset * before
    candidate = activate(activation, op.Gemm(reset_before, candidate_weight, to_candidate))

    of_candidate, of_before = (1 - update, update) if origin_mode else (update, 1 - update)
    change = before - candidate if origin_mode else candidate - before
    into_update = times_slope(gate_activation, update, change)
    into_reset = times_slope(gate_activation, reset, before)
    into_candidate = times_slope(activation, candidate, of_candidate)

    def step(carried: Tensor, rows: Tensor) -> list[Tensor]:
        g = carried + hidden_grad[rows]
        candidate_grad = g * into_candidate[rows]
        product_grad = op.Gemm(candidate_grad, candidate_weight, transB=1)
        gates_grad = op.Concat(g * into_update[rows], product_grad * into_reset[rows], axis=1)
        direct = g * of_before[rows] + product_grad * reset[rows]
        carried = assume_shape(op.Gemm(gates_grad, gate_weight, direct, transB=1), start.shape)
        return [carried, gates_grad, candidate_grad, *([] if h0 is None else [carried])]

    def run() -> list[Tensor]:
        _, *stacks = scan(step, [zeros_like(start)], [_rows_by_step(offsets, not is_reverse)])
        results = [_flat(stack)[_places(offsets, not is_reverse)] for stack in stacks[:2]]
        return results + [_after_last_step(stack, offsets) for stack in stacks[2:]]

    def nothing() -> list[Tensor]:
        return [zeros_like(x) for x in (gates, candidate, h0) if x is not None]

    gates_grad, candidate_grad, *h0_grad = _unless_empty(input, run, nothing)
    input_grad = op.Concat(gates_grad, candidate_grad, axis=1)
    of_gates = (before.swapaxes(0, 1) @ gates_grad).reshape(2 * width, width)
    buffers = op.Concat(of_gates, reset_before.swapaxes(0, 1) @ candidate_grad, axis=0)
    weight_grad = buffers.reshape(width, 3 * width)
    bias_grad = None if bias is None else input_grad.sum(0, keepdims=True)
    return input_grad, weight_grad, bias_grad, None if h0 is None else h0_grad[0]


def _initial_state(offsets: Tensor, weight: Tensor, h0: Tensor | None) -> Tensor:
    return full([offsets.size(0) - 1, weight.size(0)], 0, weight.dtype) if h0 is None else h0


def _split(rows: Tensor, bias: Tensor | None, widths: Tensor) -> list[Tensor]:
    return op.Split.all(rows if bias is None else rows + bias, widths, axis=1)


def _unless_empty(
    rows: Tensor, run: Callable[[], list[Tensor]], otherwise: Callable[[], list[Tensor]]
) -> list[Tensor]:
    """onnxruntime's Scan fails on zero steps."""
    return cond(op.Size(rows) > 0, run, otherwise)


def _rows_by_step(offsets: Tensor, from_end: bool) -> Tensor:
    """`[T,B]`: the row that each sequence reads in each step."""
    steps = arange(ragged.longest(ragged.lengths_of(offsets)))[:, None]
    rows = offsets[1:] - 1 - steps if from_end else offsets[:-1] + steps
    return op.Clip(rows, 0, offsets[-1] - 1)


def _places(offsets: Tensor, from_end: bool) -> Tensor:
    """For each row, its place in the flattened `_rows_by_step`."""
    steps = ragged.positions(offsets)
    if from_end:
        steps = ragged.repeat(ragged.lengths_of(offsets) - 1, offsets) - steps
    return steps * (offsets.size(0) - 1) + ragged.sequence_ids(offsets)


def _flat(stack: Tensor) -> Tensor:
    return op.Flatten(stack, axis=2)


def _after_last_step(stack: Tensor, offsets: Tensor) -> Tensor:
    """Each sequence's row of `stack[T,B,D]` in its own last step, and 0 for an empty one."""
    lengths = ragged.lengths_of(offsets)
    batch = lengths.size(0)
    last = _flat(stack)[op.Max(lengths - 1, 0) * batch + arange(batch)]
    return op.Where(lengths[:, None] > 0, last, 0)


def _previous_states(hidden: Tensor, start: Tensor, offsets: Tensor, is_reverse: bool) -> Tensor:
    """For each row, the state that its step began with."""
    count, ids = hidden.size(0), ragged.sequence_ids(offsets)
    neighbours = arange(count) + (1 if is_reverse else -1)
    outside = ragged.pick(offsets[1:] if is_reverse else offsets - 1, ids)
    sources = op.Where(op.Equal(neighbours, outside), count + ids, neighbours)
    return op.Concat(hidden, start, axis=0)[sources]
