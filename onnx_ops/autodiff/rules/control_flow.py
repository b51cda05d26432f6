"""If, Scan and Loop. The backward pass makes each body again, from the states that were saved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx_ops.autodiff.cotangents import add, or_zeros, zeros
from onnx_ops.autodiff.registry import Cotangents, Gradients, vjp
from onnx_ops.autodiff.rules._saved_states import save_loop_states, save_scan_states
from onnx_ops.autodiff.walk import pullback, wanted
from onnx_ops.errors import GradientError
from onnx_ops.graph import Node, Tensor, as_tensor, cond, loop, op, scan
from onnx_ops.graph.activity import active_tensors
from onnx_ops.graph.nodes import Body
from onnx_ops.graph.substitute import inline


def _wanted_captures(node: Node) -> list[Tensor]:
    if node.is_random:
        raise GradientError(
            "its body draws random numbers, which the backward pass cannot repeat",
            remedy="Draw them outside the body, or turn Dropout's training mode off",
        )
    return [x for x in node.captures if wanted(x)]


def _body_gradients(
    body: Body,
    inputs: Sequence[Tensor],
    picked: Sequence[int],
    captures: Sequence[Tensor],
    cotangents: Cotangents,
) -> list[Tensor | None]:
    """The gradients of the `picked` inputs, and then of `captures`."""

    def again(*values: Tensor) -> list[Tensor]:
        swaps = dict(zip(captures, values[len(inputs) :], strict=True))
        return inline(body, values[: len(inputs)], swaps)

    wrt = [index in picked for index in range(len(inputs))] + [True] * len(captures)
    found = pullback(again, [*inputs, *captures], cotangents, wrt)
    return [found[index] for index in picked] + found[len(inputs) :]


def _in_source_order(
    node: Node, of_inputs: dict[int, Tensor], captures: Sequence[Tensor], sums: Sequence[Tensor]
) -> Gradients:
    of_captures = dict(zip(captures, sums, strict=True))
    return [*map(of_inputs.get, range(len(node.inputs))), *map(of_captures.get, node.captures)]


@vjp("If", all_outputs=True)
def branch(node: Node, cotangents: Cotangents) -> Gradients:
    captures = _wanted_captures(node)

    def through(name: str) -> Callable[[], list[Tensor]]:
        return lambda: list(
            map(or_zeros, _body_gradients(node.attrs[name], [], [], captures, cotangents), captures)
        )

    sums = cond(node.input, through("then_branch"), through("else_branch"))
    return _in_source_order(node, {}, captures, sums)


def _outputs_before_states(node: Node) -> int:
    """A Loop's body returns its condition first."""
    return 1 if node.op_type == "Loop" else 0


@dataclass(frozen=True)
class _Recurrence:
    """A Scan or Loop body whose inputs `first`, `first + 1`, ... are its `count` states.

    `states` and `rows` are the body's inputs that need a gradient. The backward pass carries the
    cotangents of `states`, and then the sums for `captures`.
    """

    node: Node
    body: Body
    first: int
    count: int
    captures: list[Tensor]
    states: list[int]
    rows: list[int]

    @staticmethod
    def of(node: Node, first: int, count: int) -> "_Recurrence":
        body, captures = node.attrs["body"], _wanted_captures(node)
        picked = {index for index, x in enumerate(node.inputs) if wanted(x)}
        returned = body.outputs[_outputs_before_states(node) :][:count]
        while True:
            active = active_tensors(body.nodes, [*captures, *(body.inputs[i] for i in picked)])
            reached = {first + i for i, x in enumerate(returned) if x in active}
            if reached <= picked:
                break
            picked |= reached
        states = sorted(index for index in picked if index < first + count)
        return _Recurrence(node, body, first, count, captures, states, sorted(picked - {*states}))

    def start(self, cotangents: Cotangents) -> list[Tensor]:
        last = [index - self.first for index in self.states]
        of_states = [or_zeros(cotangents[i], self.node.outputs[i]) for i in last]
        return [*of_states, *map(zeros, self.captures)]

    def step_back(
        self, inputs: Sequence[Tensor], carried: Sequence[Tensor], of_stacked: Cotangents
    ) -> list[Tensor]:
        """The next `carried`, and then the gradients of `rows`."""
        of_states = dict(zip(self.states, carried, strict=False))
        cotangents = [None] * _outputs_before_states(self.node)
        of_outputs = [*cotangents, *(of_states.get(self.first + i) for i in range(self.count))]
        picked = self.states + self.rows
        found = _body_gradients(
            self.body, inputs, picked, self.captures, [*of_outputs, *of_stacked]
        )
        own = [or_zeros(g, inputs[index]) for g, index in zip(found, picked, strict=False)]
        sums = zip(carried[len(self.states) :], found[len(picked) :], strict=True)
        totals = [total if g is None else add(total, g) for total, g in sums]
        return [*own[: len(self.states)], *totals, *own[len(self.states) :]]

    def gradients(self, results: Sequence[Tensor]) -> Gradients:
        states, carried = len(self.states), len(self.states) + len(self.captures)
        own = [*results[:states], *results[carried:]]
        of_inputs = dict(zip(self.states + self.rows, own, strict=True))
        return _in_source_order(self.node, of_inputs, self.captures, results[states:carried])


@vjp("Scan", all_outputs=True)
def scan_rule(node: Node, cotangents: Cotangents) -> Gradients:
    sequences = node.operands[-node.attrs["num_scan_inputs"] :]
    count = len(node.inputs) - len(sequences)
    recurrence = _Recurrence.of(node, 0, count)
    given = [i for i, g in enumerate(cotangents[count:]) if g is not None]

    def layout(side: str, index: int) -> tuple[int, int]:
        axes, directions = (node.attr(f"scan_{side}_{key}") for key in ("axes", "directions"))
        return axes[index] if axes else 0, 1 - (directions[index] if directions else 0)

    read = [(0, 1)] * count + [layout("input", i) for i in range(len(sequences))]
    read += [layout("output", i) for i in given]
    written = [layout("input", index - count) for index in recurrence.rows]
    start = recurrence.start(cotangents)

    def step(*values: Tensor) -> list[Tensor]:
        carried, row = values[: len(start)], values[len(start) :]
        of_stacked = dict(zip(given, row[len(node.inputs) :], strict=True))
        outside = [of_stacked.get(i) for i in range(len(cotangents) - count)]
        return recurrence.step_back(row[: len(node.inputs)], carried, outside)

    attrs = {}
    for side, layouts in (("input", read), ("output", written)):
        if layouts:
            attrs[f"scan_{side}_axes"], attrs[f"scan_{side}_directions"] = zip(
                *layouts, strict=True
            )
    of_stacks = [g for g in cotangents[count:] if g is not None]
    rows = [*save_scan_states(node, count), *sequences, *of_stacks]
    return recurrence.gradients(scan(step, start, rows, reverse=False, **attrs))


@vjp("Loop", all_outputs=True)
def loop_rule(node: Node, cotangents: Cotangents) -> Gradients:
    count = len(node.inputs) - 2
    recurrence = _Recurrence.of(node, 2, count)
    start = recurrence.start(cotangents)
    if not start:
        return _in_source_order(node, {}, [], [])
    trips, states_before = save_loop_states(node)
    going = recurrence.body.inputs[1].facts.shape or ()

    def step(index: Tensor, *carried: Tensor) -> list[Tensor]:
        trip = trips - 1 - index
        inputs = [trip, as_tensor(True).reshape(*[1] * len(going)), *states_before(trip)]
        outside = [None if g is None else op.Gather(g, trip) for g in cotangents[count:]]
        return recurrence.step_back(inputs, carried, outside)

    return recurrence.gradients(loop(step, trips, start))
