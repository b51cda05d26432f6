"""Branches, loops and local functions, built from Python callables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnx_ops.errors import GraphError
from onnx_ops.graph.nodes import Body, Node, Size, Tensor, as_tensor, attach
from onnx_ops.graph.scopes import Scope, current_scope, name_prefix, setting
from onnx_ops.graph.shapes import symbols
from onnx_ops.graph.shapes.symbols import Shape, Symbol
from onnx_ops.graph.shapes.tensor_info import TensorInfo

Results = Tensor | Sequence[Tensor]
BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)


def as_list(results: Results) -> list[Tensor]:
    listed = list(results) if isinstance(results, Sequence) else [results]
    for result in listed:
        if not isinstance(result, Tensor):
            raise GraphError(f"a body must return tensors, not {result!r}")
    return listed


def trace(
    build: Callable[..., Results], inputs: Sequence[TensorInfo], closed: bool = False
) -> Body:
    """Call `build` on placeholders in a new scope, which if `closed` sees nothing outside."""
    scope = Scope(None if closed else current_scope.get())
    placeholders = [Tensor(facts, scope=scope) for facts in inputs]
    with setting(current_scope, scope):
        outputs = as_list(build(*placeholders))
    return Body(scope, placeholders, outputs)


def _varying(tensor: Tensor) -> TensorInfo:
    return replace(tensor.facts, known=None)


def _require_same_type(first: TensorInfo, second: TensorInfo, what: str) -> None:
    if first.dtype is not None and second.dtype is not None and first.dtype != second.dtype:
        raise GraphError(f"{what}: {first.dtype} and {second.dtype}")


def cond(
    condition: Tensor, if_true: Callable[[], Results], if_false: Callable[[], Results]
) -> list[Tensor]:
    """The results of one of two callables, chosen at run time."""
    _require_same_type(condition.facts, TensorInfo(BOOL), "a condition must be boolean")
    yes, no = trace(if_true, []), trace(if_false, [])
    if len(yes.outputs) != len(no.outputs):
        raise GraphError(f"the branches return {len(yes.outputs)} and {len(no.outputs)} tensors")
    facts = []
    for a, b in zip(yes.outputs, no.outputs, strict=True):
        _require_same_type(a.facts, b.facts, "the branches return different types")
        facts.append(replace(_varying(a), shape=symbols.common(a.facts.shape, b.facts.shape)))
    return list(attach(Node("If", [condition], {"then_branch": yes, "else_branch": no}), facts))


def _check_states(states: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    if len(results) < len(states):
        raise GraphError(f"the body must first return its {len(states)} new states")
    for state, result in zip(states, results, strict=False):
        _require_same_type(state.facts, result.facts, "the body changes the type of a state")


def stacked_facts(facts: TensorInfo, length: int | Symbol, axis: int = 0) -> TensorInfo:
    if facts.shape is None:
        return TensorInfo(facts.dtype)
    axis %= len(facts.shape) + 1
    return TensorInfo(facts.dtype, (*facts.shape[:axis], length, *facts.shape[axis:]))


def scan(
    step: Callable[..., Results],
    states: Sequence[Tensor],
    sequences: Sequence[Tensor],
    *,
    reverse: bool = False,
    **attrs: Any,
) -> list[Tensor]:
    """Run `step(*states, *rows)` along the first axis of `sequences`.

    `step` returns the new states and then any per-step outputs. The result is the last states and
    then those outputs, stacked in the order of the rows. States keep their shape. onnxruntime
    fails on a scan of zero steps; `loop` does not. `attrs` are those of ONNX's Scan.
    """
    if not sequences:
        raise GraphError("a scan needs at least one sequence", remedy="Use graph.loop")
    rows: list[TensorInfo] = []
    length: int | Symbol = Symbol()
    for sequence, axis in zip(
        sequences, attrs.get("scan_input_axes") or [0] * len(sequences), strict=True
    ):
        shape = sequence.facts.shape
        if shape is not None:
            sequence.size(axis)
            length, axis = shape[axis], axis % len(shape)
            shape = (*shape[:axis], *shape[axis + 1 :])
        rows.append(TensorInfo(sequence.facts.dtype, shape))
    body = trace(step, [*map(_varying, states), *rows])
    _check_states(states, body.outputs)
    for state, result in zip(states, body.outputs, strict=False):
        if conflict(state.facts.shape, result.facts.shape):
            raise GraphError(f"the body turns the state {state} into {result}")
    per_step = body.outputs[len(states) :]
    attrs |= {"body": body, "num_scan_inputs": len(sequences)}
    if reverse:
        attrs["scan_input_directions"] = [1] * len(sequences)
        if per_step:
            attrs["scan_output_directions"] = [1] * len(per_step)
    axes = attrs.get("scan_output_axes") or [0] * len(per_step)
    stacks = [stacked_facts(x.facts, length, axis) for x, axis in zip(per_step, axes, strict=True)]
    node = Node("Scan", [*states, *sequences], attrs)
    return list(attach(node, [*map(_varying, states), *stacks]))


def conflict(first: Shape | None, second: Shape | None) -> bool:
    """Whether two shapes certainly differ."""
    if first is None or second is None:
        return False
    return len(first) != len(second) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(first, second, strict=True)
    )


def loop(step: Callable[..., Results], count: Size, states: Sequence[Tensor]) -> list[Tensor]:
    """Run `step(index, *states)` `count` times. Results are as for `scan`."""

    def body(index: Tensor, going: Tensor, *current: Tensor) -> list[Tensor]:
        return [going, *as_list(step(index, *current))]

    return while_loop(body, as_tensor(count), as_tensor(True), states)


def while_loop(
    step: Callable[..., Results],
    limit: Tensor | None,
    condition: Tensor | None,
    states: Sequence[Tensor],
) -> list[Tensor]:
    """ONNX's Loop: `step(index, condition, *states)` returns the next condition first.

    A state may change its shape. `step` is then called again, on less specific placeholders.
    """
    going = TensorInfo(BOOL, () if condition is None else condition.facts.shape)
    carried = [_varying(state) for state in states]
    loose: set[Symbol] = set()
    while True:
        body = trace(step, [TensorInfo(INT64, ()), going, *carried])
        _check_states(states, body.outputs[1:])
        shapes = [
            _widened(facts.shape, result.facts.shape, loose)
            for facts, result in zip(carried, body.outputs[1:], strict=False)
        ]
        if shapes == [facts.shape for facts in carried]:
            break
        carried = [replace(f, shape=shape) for f, shape in zip(carried, shapes, strict=True)]

    def afterwards(facts: TensorInfo, keep: Callable[[Symbol], bool]) -> TensorInfo:
        if facts.shape is None:
            return facts
        dims = (dim if isinstance(dim, int) or keep(dim) else Symbol() for dim in facts.shape)
        return replace(facts, shape=tuple(dims))

    trips = Symbol()
    finals = [
        afterwards(facts, lambda dim: dim not in loose) if facts.container is None else last.facts
        for facts, last in zip(carried, body.outputs[1:], strict=False)
    ]
    # After zero trips, onnxruntime makes every dynamic size of a stacked output 0.
    stacks = [
        stacked_facts(afterwards(x.facts, lambda _: False), trips)
        for x in body.outputs[1 + len(states) :]
    ]
    node = Node("Loop", [limit, condition, *states], {"body": body})
    return list(attach(node, finals + stacks))


def _widened(assumed: Shape | None, returned: Shape | None, loose: set[Symbol]) -> Shape | None:
    """A shape that holds in every trip. `loose` collects the sizes that may vary between trips."""
    if assumed is None or returned is None or len(assumed) != len(returned):
        return None
    dims = []
    for before, after in zip(assumed, returned, strict=True):
        if before != after and before not in loose:
            before = Symbol()
            loose.add(before)
        dims.append(before)
    return tuple(dims)


def call(
    build: Callable[..., Results],
    inputs: Sequence[Tensor | None],
    *,
    name: str,
    domain: str,
    attrs: Mapping[str, Any] | None = None,
) -> list[Tensor]:
    """One node that calls a local function, whose body `build(*inputs)` makes.

    The body is specific to the inputs' types, ranks and static sizes. `attrs` only label the node.
    """

    def with_absent_inputs(*placeholders: Tensor) -> Results:
        return build(*(None if x is None else p for x, p in zip(inputs, placeholders, strict=True)))

    with setting(name_prefix, ""):
        formals = [TensorInfo() if x is None else _varying(x) for x in inputs]
        body = trace(with_absent_inputs, formals, closed=True)
    for captured in body.captures:
        if captured.name or captured.data is None:
            raise GraphError(f"the body reads {captured}", node=name, remedy="Make it an input")
    node = Node(name, list(inputs), dict(attrs or {}), domain, opset=1, function=body)
    return list(attach(node, [_varying(output) for output in body.outputs]))
