"""Backpropagation through time for one direction of an RNN, GRU or LSTM.

The forward node's output gives the gates of all steps at once. Every factor that does not depend
on the cotangent is computed before the reverse scan, and each weight's gradient after it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from onnx_ops.autodiff.cell_activations import Activation
from onnx_ops.graph import Node, Tensor, op, scan, zeros_like
from onnx_ops.graph.idioms import assume_shape


@dataclass(frozen=True)
class Run:
    """One direction, first step first. `of_h` and `of_c` are each step's outside cotangents."""

    node: Node
    activations: list[Activation]
    x: Tensor
    w: Tensor
    r: Tensor
    bias: Tensor
    h: Tensor
    h0: Tensor
    c0: Tensor
    peepholes: Tensor | None
    of_h: Tensor
    of_c: Tensor | None

    @cached_property
    def previous(self) -> Tensor:
        return assume_shape(op.Concat(self.h0[None], self.h[:-1], axis=0), self.h.shape)

    @cached_property
    def both(self) -> Tensor:
        """Each step's input and previous state, side by side."""
        return op.Concat(self.x, self.previous, axis=2)

    def gates(self, count: int) -> list[Tensor]:
        """What the gates get from the input, the previous state and both biases."""
        weights = _parts(op.Concat(self.w, self.r, axis=1), count)
        biases = _parts(self.bias.reshape(2, -1).sum(0), count)
        return [_linear(self.both, w, b) for w, b in zip(weights, biases, strict=True)]

    def gradients(self, of_gates: Tensor, h0: Tensor) -> "RunGradients":
        """The gradients where every gate is a plain sum of an input's and a state's share."""
        bias = of_gates.sum([0, 1])
        w, r = _outer(of_gates, self.x), _outer(of_gates, self.previous)
        return RunGradients(of_gates @ self.w, w, r, op.Concat(bias, bias, axis=0), h0)


class RunGradients(NamedTuple):
    x: Tensor
    w: Tensor
    r: Tensor
    bias: Tensor
    h0: Tensor
    c0: Tensor | None = None
    peepholes: Tensor | None = None


def _parts(x: Tensor, count: int) -> list[Tensor]:
    return op.Split.all(x, num_outputs=count)


def _rows(steps: Tensor) -> Tensor:
    return op.Flatten(steps, axis=2)


def _linear(steps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    product = op.Gemm(_rows(steps), weight, bias, transB=1)
    return product.reshape(steps.size(0), steps.size(1), weight.size(0))


def _outer(g: Tensor, steps: Tensor) -> Tensor:
    return op.Gemm(_rows(g), _rows(steps), transA=1)


def _side_by_side(*steps: Tensor) -> Tensor:
    """[T, B, H] each, to [T, B, count, H]."""
    return op.Concat(*(x.unsqueeze(2) for x in steps), axis=2)


def _times(state: Tensor, factors: Tensor) -> Tensor:
    """[B, H] times [B, count, H], as [B, count * H]."""
    return op.Flatten(state.unsqueeze(1) * factors, axis=1)


def rnn(run: Run) -> RunGradients:
    (activation,), (total,) = run.activations, run.gates(1)
    slopes = activation.slope(total, zeros_like(total) + 1)

    def step(later: Tensor, outside: Tensor, slope: Tensor) -> list[Tensor]:
        of_total = (later + outside) * slope
        return [of_total @ run.r, of_total]

    h0, of_totals = scan(step, [zeros_like(run.h0)], [run.of_h, slopes], reverse=True)
    return run.gradients(of_totals, h0)


def gru(run: Run) -> RunGradients:
    (gate, squash), previous = run.activations, run.previous
    update_in, reset_in, _ = run.gates(3)
    update, reset = gate(update_in), gate(reset_in)
    *r_gates, r_new = _parts(run.r, 3)
    _, _, bias_x, _, _, bias_h = _parts(run.bias, 6)
    linear_first = run.node.attr("linear_before_reset")
    recalled = _linear(previous if linear_first else reset * previous, r_new, bias_h)
    new_in = _linear(run.x, _parts(run.w, 3)[2], bias_x)
    new_in = new_in + (reset * recalled if linear_first else recalled)
    to_new = squash.slope(new_in, 1 - update)
    to_update = gate.slope(update_in, previous - squash(new_in))
    start = [zeros_like(run.h0)]

    if linear_first:

        def step(later: Tensor, outside: Tensor, keep: Tensor, factors: Tensor) -> list[Tensor]:
            total = later + outside
            of_gates = _times(total, factors)
            return [op.Gemm(of_gates, run.r, total * keep), of_gates, total]

        factors = _side_by_side(to_update, gate.slope(reset_in, to_new * recalled), to_new * reset)
        h0, by_state, totals = scan(step, start, [run.of_h, update, factors], reverse=True)
        by_input = op.Concat(by_state[:, :, : 2 * r_new.size(0)], totals * to_new, axis=2)
        for_r = _outer(by_state, previous)
    else:
        r_both = op.Concat(*r_gates, axis=0)

        def reset_first_step(later: Tensor, outside: Tensor, *row: Tensor) -> list[Tensor]:
            keep, passed, to_update, to_reset, to_new = row
            total = later + outside
            of_new = total * to_new
            of_product = of_new @ r_new
            of_gates = op.Concat(total * to_update, of_product * to_reset, axis=1)
            return [op.Gemm(of_gates, r_both, total * keep + of_product * passed), of_gates, of_new]

        rows = [run.of_h, update, reset, to_update, gate.slope(reset_in, previous), to_new]
        h0, of_gates, of_new = scan(reset_first_step, start, rows, reverse=True)
        by_state = by_input = op.Concat(of_gates, of_new, axis=2)
        for_r = op.Concat(_outer(of_gates, previous), _outer(of_new, reset * previous), axis=0)
    bias = op.Concat(by_input.sum([0, 1]), by_state.sum([0, 1]), axis=0)
    return RunGradients(by_input @ run.w, _outer(by_input, run.x), for_r, bias, h0)


def lstm(run: Run) -> RunGradients:
    gate, squash, squash_cell = run.activations
    admit_in, show_in, keep_in, new_in = run.gates(4)
    coupled = run.node.attr("input_forget")
    peepholes = None if run.peepholes is None else _parts(run.peepholes, 3)
    new = squash(new_in)

    def openings(admit_in: Tensor, keep_in: Tensor, cell: Tensor) -> list[Tensor]:
        if peepholes is not None:
            admit_in, keep_in = admit_in + cell * peepholes[0], keep_in + cell * peepholes[2]
        admit = gate(admit_in)
        return [admit, 1 - admit if coupled else gate(keep_in), admit_in, keep_in]

    def peeping_step(cell: Tensor, admit_in: Tensor, keep_in: Tensor, new: Tensor) -> list[Tensor]:
        admit, keep, *_ = openings(admit_in, keep_in, cell)
        return [keep * cell + admit * new] * 2

    if peepholes is None:
        admit, keep, *_ = openings(admit_in, keep_in, run.c0)
        _, cells = scan(lambda c, k, added: [k * c + added] * 2, [run.c0], [keep, admit * new])
    else:
        _, cells = scan(peeping_step, [run.c0], [admit_in, keep_in, new])
        show_in = show_in + cells * peepholes[1]
    before = op.Concat(run.c0[None], cells[:-1], axis=0)
    admit, keep, admit_in, keep_in = openings(admit_in, keep_in, before)
    to_admit = gate.slope(admit_in, new - before if coupled else new)
    to_keep = zeros_like(before) if coupled else gate.slope(keep_in, before)
    to_show = gate.slope(show_in, squash_cell(cells))
    to_cell = squash_cell.slope(cells, gate(show_in))
    if peepholes is not None:
        to_cell = to_cell + to_show * peepholes[1]
        keep = keep + to_admit * peepholes[0] + to_keep * peepholes[2]

    def step(later_h: Tensor, later_c: Tensor, outside: Tensor, *row: Tensor) -> list[Tensor]:
        to_cell, keep, to_admit, to_show, to_keep, to_new, *outside_c = row
        of_h = later_h + outside
        of_c = sum(outside_c, later_c + of_h * to_cell)
        of_gates = op.Concat(of_c * to_admit, of_h * to_show, of_c * to_keep, of_c * to_new, axis=1)
        return [of_gates @ run.r, of_c * keep, of_gates]

    rows = [run.of_h, to_cell, keep, to_admit, to_show, to_keep, squash.slope(new_in, admit)]
    rows += [] if run.of_c is None else [run.of_c]
    h0, c0, of_gates = scan(step, [zeros_like(run.h0)] * 2, rows, reverse=True)
    peeped = of_gates[:, :, : 3 * run.r.size(1)] * op.Concat(before, cells, before, axis=2)
    return run.gradients(of_gates, h0)._replace(c0=c0, peepholes=peeped.sum([0, 1]))
