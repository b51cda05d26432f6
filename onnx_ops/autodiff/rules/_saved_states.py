"""Make a forward Scan or Loop record the states that each of its steps starts from."""

from collections.abc import Callable, Sequence
from typing import Any

from onnx_ops.graph import Node, Size, Tensor, as_tensor, loop, op
from onnx_ops.graph.control import stacked_facts
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.graph.nodes import Body, extend
from onnx_ops.graph.shapes.symbols import Symbol
from onnx_ops.graph.shapes.tensor_info import element_type
from onnx_ops.graph.substitute import inline


def _also_stack(node: Node, values: Sequence[Tensor]) -> list[Tensor]:
    if node.extends is not None:  # it is the loop that stacks them, differentiated in its turn
        return node.outputs[len(node.outputs) - len(values) :]
    body = node.attrs["body"]
    attrs: dict[str, Any] = node.attrs | {
        "body": Body(body.scope, body.inputs, [*body.outputs, *values])
    }
    for name in ("scan_output_axes", "scan_output_directions"):
        if name in attrs:
            attrs[name] = [*attrs[name], *[0] * len(values)]
    steps = Symbol()
    return extend(node, [stacked_facts(value.facts, steps) for value in values], attrs=attrs)


def save_scan_states(node: Node, count: int) -> list[Tensor]:
    return _also_stack(node, node.attrs["body"].inputs[:count])


def save_loop_states(node: Node) -> tuple[Size, Callable[[Tensor], list[Tensor]]]:
    """The number of trips made, and a function from a trip's index to its states.

    States of a provenly fixed shape are stacked by the loop itself. Others go into ONNX sequences
    in a second run. Sequences cannot be nested, so a state that is one is computed again for each
    trip; that work drops out of the file if no gradient reads it, as with a list that only grows.
    """
    body, initial = node.attrs["body"], [x for x in node.inputs[2:] if x is not None]
    states = body.inputs[2:]
    tensors = [x for x in states if x.facts.container is None]
    fixed = [
        state
        for state, first in zip(states, initial, strict=True)
        if state in tensors and first.facts.shape is not None and state.facts.shape == first.shape
    ]
    varying = [x for x in tensors if x not in fixed]
    indices, *stacks = _also_stack(node, [body.inputs[0], *fixed])
    trips = indices.size(0)

    def advance(index: Tensor, *current: Tensor) -> list[Tensor]:
        return inline(body, [index, as_tensor(True), *current])[1 : 1 + len(states)]

    def record(index: Tensor, *carried: Tensor) -> list[Tensor]:
        current, lists = carried[: len(states)], carried[len(states) :]
        noted = (current[states.index(state)] for state in varying)
        return [*advance(index, *current), *map(op.SequenceInsert, lists, noted)]

    empty = [op.SequenceEmpty(dtype=element_type(state.dtype)) for state in varying]
    lists = loop(record, trips, [*initial, *empty])[len(states) :] if varying else []

    def states_before(trip: Tensor) -> list[Tensor]:
        found = dict(zip(fixed, (op.Gather(stack, trip) for stack in stacks), strict=True))
        found |= zip(varying, (op.SequenceAt(items, trip) for items in lists), strict=True)
        if len(found) < len(states):
            found = dict(zip(states, loop(advance, trip, initial), strict=True)) | found
        return [assume_shape(found[state], state.facts.shape) for state in states]

    return trips, states_before
