"""Batching, as JAX's `vmap`: run a computation for many values at once, along a new first axis.

Each position on that axis is a lane. An operator without a batched form runs in a Loop over them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from onnx_ops.autodiff.transforms.batched_forms import FORMS, Lanes, Operands
from onnx_ops.autodiff.transforms.sizes import with_facts
from onnx_ops.graph.builder import op
from onnx_ops.graph.control import cond, loop, scan, while_loop
from onnx_ops.graph.helpers import assume_shape, count_of
from onnx_ops.graph.nodes import (
    Body,
    Node,
    Size,
    Tensor,
    as_tensor,
    made_since,
    next_serial,
    with_nested,
)
from onnx_ops.graph.scopes import current_scope, name_prefix, setting
from onnx_ops.graph.shapes.tensor_info import TensorInfo
from onnx_ops.graph.substitute import Copier

LaneFunction = Callable[..., Sequence[Tensor]]
_SHAPE_READERS = ("Shape", "Size")


def vmap(function: LaneFunction, arguments: Sequence[Tensor], count: Size) -> list[Tensor]:
    """The results of `function` for each of the `count` rows of `arguments`, stacked."""
    facts = [TensorInfo(x.dtype, x.shape[1:]) for x in arguments]
    return Lane(function, facts).batched(arguments, count)


def value_dependent(nodes: Iterable[Node], sources: Iterable[Tensor]) -> set[Tensor]:
    """`sources`, and each output of `nodes` that depends on more than their shapes."""
    found = set(sources)
    for node in nodes:
        if node.op_type not in _SHAPE_READERS and not found.isdisjoint(node.sources):
            found.update(node.outputs)
    return found


class _RaggedLanesError(Exception):
    """The lanes' values cannot be stacked, as their shapes may differ or are not known."""


class Lane:
    """What `function` computes for one lane. The part that no lane changes is computed once."""

    def __init__(self, function: LaneFunction, facts: Sequence[TensorInfo]) -> None:
        since = next_serial()
        self.inputs = [Tensor(item, scope=current_scope.get()) for item in facts]
        self.outputs = list(function(*self.inputs))
        self.nodes = made_since(self.outputs, since)

    @property
    def values(self) -> set[Tensor]:
        """The tensors that differ between lanes."""
        return value_dependent(self.nodes, self.inputs)

    def batched(self, arguments: Sequence[Tensor], count: Size) -> list[Tensor]:
        """The outputs of all lanes, from the inputs of all."""
        batcher = _Batcher(Lanes(count), {}, {})
        for lane, whole in zip(self.inputs, arguments, strict=True):
            batcher.set_stacked(lane, whole)
        try:
            batcher.run(self.nodes)
            return list(map(batcher.stack_of, self.outputs))
        except _RaggedLanesError:
            return self.in_turn(arguments, count)

    def in_turn(self, arguments: Sequence[Tensor], count: Size) -> list[Tensor]:
        """As `batched`, but one lane after the other, which needs the memory of only one."""

        def step(index: Tensor) -> list[Tensor]:
            pairs = zip(self.inputs, arguments, strict=True)
            rows = {lane: with_facts(op.Gather(whole, index), lane.facts) for lane, whole in pairs}
            copier = Copier(rows, stands_in=True)
            for node in self.nodes:
                if any(x in copier.copies for x in node.sources):
                    copier.copy(node)
            return list(map(copier, self.outputs))

        return list(map(Lanes(count).shaped, loop(step, count, []), self.outputs))


class _Batcher:
    """`stacks` has the tensors that differ between lanes. `shared` maps others to their copies."""

    def __init__(
        self, lanes: Lanes, stacks: Mapping[Tensor, Tensor], shared: Mapping[Tensor, Tensor]
    ) -> None:
        self.lanes, self.stacks = lanes, dict(stacks)
        self.shared = Copier(shared, stands_in=True)

    def set_stacked(self, lane: Tensor, stack: Tensor) -> None:
        self.stacks[lane] = self.lanes.shaped(stack, lane)

    def stack_of(self, x: Tensor) -> Tensor:
        if x.facts.shape is None:
            raise _RaggedLanesError
        return self.stacks[x] if x in self.stacks else self.lanes.repeated(self.shared(x))

    def run(self, nodes: Iterable[Node], *, copy_all: bool = False) -> None:
        for node in nodes:
            if not self.stacks.keys().isdisjoint(node.sources):
                with setting(name_prefix, node.prefix):
                    self._batch(node)
            elif copy_all or any(x in self.shared.copies for x in node.sources):
                self.shared.copy(node)

    def _batch(self, node: Node) -> None:
        if node.op_type in _SHAPE_READERS:
            self.shared.copies[node.output] = with_facts(self._sizes(node), node.output.facts)
            return
        if any(x.facts.shape is None for x in node.outputs):
            raise _RaggedLanesError
        if node.bodies and not node.domain and _has_stackable_values(node):
            control = {"If": self._branch, "Loop": self._loop, "Scan": self._scan}
            if control[node.op_type](node):
                return
        results = None
        form = FORMS.get((node.domain, node.op_type))
        if form is not None and all(x.facts.shape is not None for x in node.operands):
            values = [x if x is None else self.stacks.get(x, self.shared(x)) for x in node.inputs]
            stacked = [x in self.stacks for x in node.inputs]
            results = form(node, Operands(self.lanes, values, stacked))
        for lane, stack in zip(node.outputs, results or self._in_turn(node), strict=True):
            self.set_stacked(lane, stack)

    def _sizes(self, node: Node) -> Tensor:
        stack = self.stacks[node.input]
        if node.op_type == "Size":
            return as_tensor(count_of(stack.sizes()[1:]))
        axes = range(1, stack.rank)[node.attr("start") : node.attr("end")]
        return op.Shape(stack, start=axes.start, end=axes.stop)

    def _in_turn(self, node: Node) -> list[Tensor]:
        varying = [x for x in node.sources if x in self.stacks]
        may_steer = node.op_type in ("NonZero", "Unique") or not all(x.is_float for x in varying)
        if may_steer and not all(isinstance(dim, int) for y in node.outputs for dim in y.shape):
            raise _RaggedLanesError

        def step(index: Tensor) -> list[Tensor]:
            rows = {x: with_facts(op.Gather(self.stacks[x], index), x.facts) for x in varying}
            copies = {x: self.shared(x) for x in node.sources} | rows
            return Copier(copies, stands_in=True).copy(replace(node, extends=None))

        return loop(step, self.lanes.count, [])

    def _varying_outputs(self, body: Body, inputs: Iterable[Tensor]) -> list[bool]:
        varying = value_dependent(body.nodes, [*self.stacks.keys() & body.captures, *inputs])
        return [y in varying for y in body.outputs]

    def _inline(
        self, body: Body, takes: Sequence[bool], gives: Sequence[bool], *inputs: Tensor
    ) -> list[Tensor]:
        """The body again. `takes` and `gives` say which of its inputs and outputs are stacks."""
        stacks = {x: self.stacks[x] for x in body.captures if x in self.stacks}
        inner = _Batcher(self.lanes, stacks, {x: self.shared(x) for x in body.captures})
        for formal, given, is_stack in zip(body.inputs, inputs, takes, strict=True):
            if is_stack:
                inner.stacks[formal] = given
            else:
                inner.shared.copies[formal] = given
        inner.run(body.nodes, copy_all=True)
        pairs = zip(body.outputs, gives, strict=True)
        return [inner.stack_of(y) if is_stack else inner.shared(y) for y, is_stack in pairs]

    def _record(self, node: Node, results: Sequence[Tensor], gives: Sequence[bool]) -> bool:
        for old, new, is_stack in zip(node.outputs, results, gives, strict=True):
            if is_stack:
                self.set_stacked(old, new)
            else:
                self.shared.copies[old] = assume_shape(new, old.facts.shape)
        return True

    def _branch(self, node: Node) -> bool:
        if node.input in self.stacks:
            return False
        bodies = node.attrs["then_branch"], node.attrs["else_branch"]
        gives = list(map(any, zip(*(self._varying_outputs(b, []) for b in bodies), strict=True)))
        yes, no = (partial(self._inline, body, [], gives) for body in bodies)
        return self._record(node, cond(self.shared(node.input), yes, no), gives)

    def _recurrence(self, node: Node, first: int, count: int) -> tuple[list[bool], list[bool]]:
        """Which inputs and outputs of a loop's body are stacks. Its states start at `first`."""
        body, skipped = node.attrs["body"], min(first, 1)  # a Loop returns its condition first
        takes = [x in self.stacks for x in node.inputs]
        takes += [False] * (len(body.inputs) - len(takes))
        while True:
            stacks = [x for x, is_stack in zip(body.inputs, takes, strict=True) if is_stack]
            gives = self._varying_outputs(body, stacks)
            states = [takes[first + i] or gives[skipped + i] for i in range(count)]
            gives[skipped : skipped + count] = states
            if states == takes[first : first + count]:
                return takes, gives
            takes[first : first + count] = states

    def _operands(self, inputs: Sequence[Tensor | None], takes: Sequence[bool]) -> list[Tensor]:
        pairs = ((x, is_stack) for x, is_stack in zip(inputs, takes, strict=True) if x is not None)
        return [self.stack_of(x) if is_stack else self.shared(x) for x, is_stack in pairs]

    def _scan(self, node: Node) -> bool:
        attrs = dict(node.attrs)
        body, count = attrs.pop("body"), len(node.inputs) - attrs.pop("num_scan_inputs")
        takes, gives = self._recurrence(node, 0, count)
        for key, tensors, stacks in (
            ("scan_input_axes", node.operands, takes),
            ("scan_output_axes", node.outputs, gives),
        ):
            if axes := attrs.get(key) or [0] * (len(tensors) - count):
                triples = zip(axes, tensors[count:], stacks[count:], strict=True)
                attrs[key] = [axis % x.rank + is_stack for axis, x, is_stack in triples]
        operands, step = (
            self._operands(node.inputs, takes),
            partial(self._inline, body, takes, gives),
        )
        return self._record(node, scan(step, operands[:count], operands[count:], **attrs), gives)

    def _loop(self, node: Node) -> bool:
        count = max(len(node.inputs) - 2, 0)
        takes, gives = self._recurrence(node, 2, count)
        if takes[0] or takes[1] or gives[0]:
            return False
        limit, going = (x if x is None else self.shared(x) for x in map(node.optional, (0, 1)))
        step = partial(self._inline, node.attrs["body"], takes, gives)
        results = while_loop(step, limit, going, self._operands(node.inputs[2:], takes[2:]))
        for index in range(count, len(results)):
            if gives[1 + index]:
                # After zero trips, a dynamic number of lanes would be 0 too.
                trips, _, *rest = results[index].sizes()
                stack = results[index].reshape(trips, self.lanes.count, *rest)
                results[index] = stack.swapaxes(0, 1)
        return self._record(node, results, gives[1:])


def _has_stackable_values(node: Node) -> bool:
    inside = (x for inner in with_nested([node]) for x in (*inner.sources, *inner.outputs))
    return node.op_type in ("If", "Loop", "Scan") and all(x.facts.shape is not None for x in inside)
