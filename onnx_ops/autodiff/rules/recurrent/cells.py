"""One direction of an RNN, GRU or LSTM as a scan, which records its gates.

The usual cells get a short backward pass: every factor that does not depend on the cotangent is
computed for all steps before the reverse scan, and the weight's gradient in one product after it.
Other activations, clipping and peepholes are differentiated like any other scan.
"""

from dataclasses import dataclass

from onnx_ops.autodiff.cotangents import or_zeros
from onnx_ops.autodiff.products import rows, sum_leading, summed_outer
from onnx_ops.autodiff.registry import Cotangents, custom_vjp
from onnx_ops.autodiff.rules.recurrent.activations import Activation
from onnx_ops.graph import Node, Tensor, op, scan, zeros_like
from onnx_ops.graph.helpers import assume_shape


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


def gru(layer: Layer) -> list[Tensor]:
    (gate, squash), size = layer.activations, layer.r.size(1)
    linear_first = layer.node.attr("linear_before_reset")
    r_gates, r_new = layer.r[: 2 * size], layer.r[2 * size :]
    recall_bias = layer.bias[5 * size :]
    for_gates = layer.project(layer.w[: 2 * size], layer.summed_bias[: 2 * size])
    for_new = layer.project(layer.w[2 * size :], layer.bias[2 * size : 3 * size])

    def step(h: Tensor, for_gates: Tensor, for_new: Tensor) -> list[Tensor]:
        update, reset = _parts(gate(op.Gemm(h, r_gates, for_gates, transB=1)), 2, axis=1)
        recalled = op.Gemm(h if linear_first else reset * h, r_new, recall_bias, transB=1)
        recalled = reset * recalled if linear_first else recalled
        new = squash(for_new + recalled)
        kept = update * (h - new)
        return [new + kept] * 2 + [update, reset, new, kept, recalled]

    results = scan(step, [layer.h0], [for_gates, for_new])
    _, h, update, reset, new, kept, recalled = results

    def backward(cotangents: Cotangents) -> list[Tensor] | None:
        _, of_h, *others = cotangents
        if of_h is None or any(g is not None for g in (cotangents[0], *others)):
            return None
        previous, taken = _before(layer.h0, h), 1 - update
        to_update, to_new = kept * taken, taken * (1 - new * new)
        read = previous if linear_first else reset * previous
        to_reset = (recalled if linear_first else read) * (1 - reset)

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

        factors = [of_h, update, reset, to_update, to_reset, to_new]
        of_h0, of_gates, of_new, of_recalled = scan(
            step_back, [zeros_like(layer.h0)], factors, reverse=True
        )
        of_weights = (
            summed_outer(of_gates, previous),
            summed_outer(of_recalled, read),
            sum_leading(of_recalled, 2),
        )
        return [of_h0, of_gates, of_new, *of_weights]

    if layer.is_usual:
        custom_vjp(h, [layer.h0, for_gates, for_new, r_gates, r_new, recall_bias], backward)
    return [h]


def lstm(layer: Layer) -> list[Tensor]:
    gate, squash, squash_cell = layer.activations
    peepholes = None if layer.peepholes is None else _parts(layer.peepholes, 3)
    given = layer.project(layer.w, layer.summed_bias)

    def peeping(total: Tensor, cell: Tensor, index: int) -> Tensor:
        return gate(total if peepholes is None else total + cell * peepholes[index])

    def step(h: Tensor, cell: Tensor, given: Tensor) -> list[Tensor]:
        input_gate, output_gate, forget_gate, candidate = _parts(
            op.Gemm(h, layer.r, given, transB=1), 4, axis=1
        )
        input_gate, candidate = peeping(input_gate, cell, 0), squash(candidate)
        forget_gate = (
            1 - input_gate if layer.node.attr("input_forget") else peeping(forget_gate, cell, 2)
        )
        kept, added = forget_gate * cell, input_gate * candidate
        cell = kept + added
        output_gate, squashed = peeping(output_gate, cell, 1), squash_cell(cell)
        return [output_gate * squashed, cell] * 2 + [
            input_gate,
            output_gate,
            forget_gate,
            candidate,
            kept,
            added,
            squashed,
        ]

    _, _, h, cells, *gates = scan(step, [layer.h0, layer.c0], [given])
    input_gate, output_gate, forget_gate, candidate, kept, added, squashed = gates

    def step_back(
        later_h: Tensor, later_cell: Tensor, outside: Tensor, *row: Tensor
    ) -> list[Tensor]:
        forget_gate, to_cell, to_input, to_output, to_forget, to_candidate, *outside_cell = row
        of_h = later_h + outside
        of_cell = sum(outside_cell, later_cell + of_h * to_cell)
        parts = of_cell * to_input, of_h * to_output, of_cell * to_forget, of_cell * to_candidate
        of_gates = op.Concat(*parts, axis=1)
        return [of_gates @ layer.r, of_cell * forget_gate, of_gates]

    def backward(cotangents: Cotangents) -> list[Tensor] | None:
        of_h, of_cells = cotangents[2:4]
        if any(g is not None for g in (*cotangents[:2], *cotangents[4:])):
            return None
        factors = [or_zeros(of_h, h), forget_gate, output_gate - h * squashed]
        factors += [
            added * (1 - input_gate),
            h * (1 - output_gate),
            kept * (1 - forget_gate),
            input_gate - added * candidate,
        ]
        factors += [] if of_cells is None else [of_cells]
        of_h0, of_c0, of_gates = scan(step_back, [zeros_like(layer.h0)] * 2, factors, reverse=True)
        return [of_h0, of_c0, of_gates, summed_outer(of_gates, _before(layer.h0, h))]

    if layer.is_usual:
        custom_vjp(h, [layer.h0, layer.c0, given, layer.r], backward)
    return [h, cells]
