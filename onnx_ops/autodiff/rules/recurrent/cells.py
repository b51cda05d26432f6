"""One direction of an RNN, GRU or LSTM as a scan, which records its gates.

The usual cells get a short backward pass: every factor that does not depend on the cotangent is
computed for all steps before the reverse scan, and the weight's gradient in one product after it.
Both passes are functions that native kernels replace.
Other activations, clipping and peepholes are differentiated like any other scan.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from onnx_ops.autodiff.cotangents import or_zeros
from onnx_ops.autodiff.fusion import fused, fused_gradient, fusing
from onnx_ops.autodiff.products import rows, sum_leading, summed_outer
from onnx_ops.autodiff.registry import Cotangents, custom_vjp
from onnx_ops.autodiff.rules.recurrent.activations import Activation
from onnx_ops.graph import Node, Tensor, full, op, scan
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.graph.scopes import setting


@dataclass(frozen=True)
class Layer:
    """The inputs of one direction, with its first step first."""

    node: Node
    activations: list[Activation]
    x: Tensor
    w: Tensor
    r: Tensor
    bias: Tensor
    h0: Tensor
    c0: Tensor
    peepholes: Tensor | None

    def project(self, w: Tensor, bias: Tensor) -> Tensor:
        """The input's share of some gates, for all steps at once."""
        product = op.Gemm(rows(self.x), w, bias, transB=1)
        return product.reshape(self.x.size(0), self.x.size(1), w.size(0))

    @property
    def summed_bias(self) -> Tensor:
        return self.bias.reshape(2, self.r.size(0)).sum(0)

    @property
    def is_usual(self) -> bool:
        names = [activation.name for activation in self.activations]
        unusual = self.node.attr("clip") is not None or self.node.attr("input_forget")
        return (
            names[0] == "Sigmoid"
            and set(names[1:]) == {"Tanh"}
            and not unusual
            and self.peepholes is None
        )


def _parts(x: Tensor, count: int, axis: int = 0) -> list[Tensor]:
    return op.Split.all(x, num_outputs=count, axis=axis)


def _before(first: Tensor, steps: Tensor) -> Tensor:
    return assume_shape(op.Concat(first[None], steps[:-1], axis=0), steps.shape)


def rnn(layer: Layer) -> list[Tensor]:
    (squash,) = layer.activations

    def step(h: Tensor, given: Tensor) -> list[Tensor]:
        return [squash(op.Gemm(h, layer.r, given, transB=1))] * 2

    return scan(step, [layer.h0], [layer.project(layer.w, layer.summed_bias)])[1:]


def _short_rule(
    h: Tensor,
    steps: Sequence[Tensor],
    inputs: list[Tensor],
    rule: Callable[..., list[Tensor]],
) -> None:
    """Let `rule`, given a cotangent or `None` for each of `steps`, lead from `h` to `inputs`."""
    assert h.node is not None
    outputs = h.node.outputs

    def backward(cotangents: Cotangents) -> list[Tensor] | None:
        found = dict(zip(outputs, cotangents, strict=True))
        seeds = [found.pop(x) for x in steps]
        return None if any(g is not None for g in found.values()) else rule(*seeds)

    custom_vjp(h, inputs, backward)


def gru(layer: Layer) -> list[Tensor]:
    size, linear_first = layer.r.size(1), bool(layer.node.attr("linear_before_reset"))
    inputs = [
        layer.project(layer.w[: 2 * size], layer.summed_bias[: 2 * size]),
        layer.project(layer.w[2 * size :], layer.bias[2 * size : 3 * size]),
        layer.r,
        layer.bias[5 * size :],
        layer.h0,
    ]
    steps = partial(_gru_steps, layer.activations, linear_first)
    has_kernel = layer.is_usual and linear_first
    h, *gates = fused("GRUSteps", steps, *inputs) if has_kernel else steps(*inputs)

    def backward(g: Tensor) -> list[Tensor]:
        previous, steps_back = _before(layer.h0, h), partial(_gru_steps_back, linear_first)
        with setting(fusing, fusing.get() and has_kernel):
            found = fused_gradient("GRUStepsGrad", steps_back, g, [previous, *gates], layer.r)
        of_gates, of_new, of_recalled, of_h0 = found
        read = previous if linear_first else gates[1] * previous
        of_r = op.Concat(summed_outer(of_gates, previous), summed_outer(of_recalled, read), axis=0)
        return [of_gates, of_new, of_r, sum_leading(of_recalled, 2), of_h0]

    if layer.is_usual:
        _short_rule(h, [h], inputs, backward)
    return [h]


def _gru_weights(r: Tensor) -> tuple[Tensor, Tensor]:
    return r[: 2 * r.size(1)], r[2 * r.size(1) :]


def _gru_steps(
    activations: Sequence[Activation],
    linear_first: bool,
    for_gates: Tensor,
    for_new: Tensor,
    r: Tensor,
    recall_bias: Tensor,
    h0: Tensor,
) -> list[Tensor]:
    """For each step: the state, the update and reset gates, the candidate and its recalled part."""
    (gate, squash), (r_gates, r_new) = activations, _gru_weights(r)

    def step(h: Tensor, for_gates: Tensor, for_new: Tensor) -> list[Tensor]:
        update, reset = _parts(gate(op.Gemm(h, r_gates, for_gates, transB=1)), 2, axis=1)
        recalled = op.Gemm(h if linear_first else reset * h, r_new, recall_bias, transB=1)
        recalled = reset * recalled if linear_first else recalled
        new = squash(for_new + recalled)
        return [new + update * (h - new)] * 2 + [update, reset, new, recalled]

    return scan(step, [h0], [for_gates, for_new])[1:]


def _gru_steps_back(
    linear_first: bool,
    g: Tensor,
    previous: Tensor,
    update: Tensor,
    reset: Tensor,
    new: Tensor,
    recalled: Tensor,
    r: Tensor,
) -> list[Tensor]:
    """The gradients of the gates' sums, the candidate's, its recalled part and the first state."""
    (r_gates, r_new), taken = _gru_weights(r), 1 - update
    to_update, to_new = update * (previous - new) * taken, taken * (1 - new * new)
    to_reset = (recalled if linear_first else reset * previous) * (1 - reset)

    def step_back(later: Tensor, outside: Tensor, *row: Tensor) -> list[Tensor]:
        update, reset, to_update, to_reset, to_new = row
        total = later + outside
        of_new = total * to_new
        if linear_first:
            of_recalled, of_reset = of_new * reset, of_new * to_reset
            earlier = op.Gemm(of_recalled, r_new, total * update)
        else:
            of_recalled, of_read = of_new, of_new @ r_new
            of_reset, earlier = of_read * to_reset, of_read * reset + total * update
        of_gates = op.Concat(total * to_update, of_reset, axis=1)
        return [op.Gemm(of_gates, r_gates, earlier), of_gates, of_new, of_recalled]

    factors = [g, update, reset, to_update, to_reset, to_new]
    of_h0, *by_step = scan(step_back, [_zero_state(g)], factors, reverse=True)
    return [*by_step, of_h0]


def _zero_state(steps: Tensor) -> Tensor:
    return full(steps.sizes()[1:], 0, steps.dtype)


def lstm(layer: Layer) -> list[Tensor]:
    inputs = [layer.project(layer.w, layer.summed_bias), layer.r, layer.h0, layer.c0]
    steps = partial(_lstm_steps, layer)
    h, cells, *gates = fused("LSTMSteps", steps, *inputs) if layer.is_usual else steps(*inputs)

    def backward(g: Tensor | None, of_cells: Tensor | None) -> list[Tensor]:
        others = [layer.r, layer.c0, *([] if of_cells is None else [of_cells])]
        of_gates, of_h0, of_c0 = fused_gradient(
            "LSTMStepsGrad", _lstm_steps_back, or_zeros(g, h), [cells, *gates], *others
        )
        return [of_gates, summed_outer(of_gates, _before(layer.h0, h)), of_h0, of_c0]

    if layer.is_usual:
        _short_rule(h, [h, cells], inputs, backward)
    return [h, cells]


def _lstm_steps(layer: Layer, given: Tensor, r: Tensor, h0: Tensor, c0: Tensor) -> list[Tensor]:
    """For each step: the state, the cell, the input, output and forget gates, and the candidate."""
    gate, squash, squash_cell = layer.activations
    peepholes = None if layer.peepholes is None else _parts(layer.peepholes, 3)

    def peeping(total: Tensor, cell: Tensor, index: int) -> Tensor:
        return gate(total if peepholes is None else total + cell * peepholes[index])

    def step(h: Tensor, cell: Tensor, given: Tensor) -> list[Tensor]:
        input_gate, output_gate, forget_gate, candidate = _parts(
            op.Gemm(h, r, given, transB=1), 4, axis=1
        )
        input_gate, candidate = peeping(input_gate, cell, 0), squash(candidate)
        forget_gate = (
            1 - input_gate if layer.node.attr("input_forget") else peeping(forget_gate, cell, 2)
        )
        cell = forget_gate * cell + input_gate * candidate
        output_gate = peeping(output_gate, cell, 1)
        states = [output_gate * squash_cell(cell), cell]
        return [*states, *states, input_gate, output_gate, forget_gate, candidate]

    return scan(step, [h0, c0], [given])[2:]


def _lstm_steps_back(
    g: Tensor,
    cells: Tensor,
    input_gate: Tensor,
    output_gate: Tensor,
    forget_gate: Tensor,
    candidate: Tensor,
    r: Tensor,
    c0: Tensor,
    *of_cells: Tensor,
) -> list[Tensor]:
    """The gradients of the gates' sums, of the first state and of the first cell."""

    def step_back(
        later_h: Tensor, later_cell: Tensor, outside: Tensor, *row: Tensor
    ) -> list[Tensor]:
        forget_gate, to_cell, to_input, to_output, to_forget, to_candidate, *outside_cell = row
        of_h = later_h + outside
        of_cell = sum(outside_cell, later_cell + of_h * to_cell)
        parts = of_cell * to_input, of_h * to_output, of_cell * to_forget, of_cell * to_candidate
        of_gates = op.Concat(*parts, axis=1)
        return [of_gates @ r, of_cell * forget_gate, of_gates]

    squashed, added = op.Tanh(cells), input_gate * candidate
    h = output_gate * squashed
    factors = [
        g,
        forget_gate,
        output_gate - h * squashed,
        added * (1 - input_gate),
        h * (1 - output_gate),
        forget_gate * _before(c0, cells) * (1 - forget_gate),
        input_gate - added * candidate,
    ]
    of_h0, of_c0, of_gates = scan(
        step_back, [_zero_state(g)] * 2, [*factors, *of_cells], reverse=True
    )
    return [of_gates, of_h0, of_c0]
