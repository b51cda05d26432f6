"""Each sample's gradient.

One ordinary backward pass gives the cotangents of the activations, whose rows are the samples' own.
Only where those meet a weight is the node's rule batched over the samples. If samples may mix,
there is one whole backward pass for each, on the whole batch.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from onnx_ops.autodiff.cotangents import add, cotangent_type, or_zeros
from onnx_ops.autodiff.transforms.batch import Batch, Rows
from onnx_ops.autodiff.transforms.batching import Lane, vmap
from onnx_ops.autodiff.transforms.sample_flow import Meeting, Role, SampleFlow, SamplesMayMixError
from onnx_ops.autodiff.walk import backward, pullback
from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.helpers import arange
from onnx_ops.graph.nodes import Tensor
from onnx_ops.graph.scopes import name_prefix, setting
from onnx_ops.graph.shapes.tensor_info import TensorInfo
from onnx_ops.graph.substitute import Copier

Seeds = Mapping[Tensor, Tensor]


class SampleGradients:
    """The gradients for `wrt` of the tensors in `roles`. Call it on their cotangents.

    The cotangent of a tensor with rows has its shape; that of a shared one is a stack over the
    samples. Each result has the samples first. One in `own_rows` has only each sample's own rows.
    """

    def __init__(self, batch: Batch, roles: Mapping[Tensor, Role], wrt: Sequence[Tensor]) -> None:
        self.batch, self.roles, self.wrt = batch, dict(roles), list(wrt)
        self.own_rows = {x: batch.rows[x] for x in wrt if x in batch.fed and x in batch.rows}
        self.flow: SampleFlow | None = None
        self.obstacle: str | None = None
        if batch.dim != 1:
            try:
                self.flow = SampleFlow(batch, roles, wrt)
            except SamplesMayMixError as error:
                self.obstacle = str(error)
        if self.flow is not None:
            for x, role in self.flow.roles.items():
                if x in wrt and x in batch.fed:
                    self.own_rows.pop(x, None)
                    self.own_rows |= {} if role is None else {x: role}

    def warn_of_mixing(self) -> None:
        if self.obstacle is not None:
            warnings.warn(
                f"{self.obstacle} may mix the samples of a batch. Each sample's result is exact "
                "within its batch, but may depend on the other samples, and what it does to their "
                "inputs is left out. It takes a backward pass for each sample",
                stacklevel=5,
            )

    def __call__(self, seeds: Seeds) -> list[Tensor]:
        if self.flow is not None:
            return self._by_rows(self.flow, seeds)
        if self.obstacle is not None:
            return self._in_turn(seeds)
        alone = {x: g.squeeze(0) if self.roles[x] is None else g for x, g in seeds.items()}
        pairs = zip(self.wrt, map(or_zeros, backward(alone, self.wrt), self.wrt), strict=True)
        return [self._own(x, g) if x in self.own_rows else g.unsqueeze(0) for x, g in pairs]

    def _own(self, x: Tensor, g: Tensor) -> Tensor:
        rows = self.own_rows[x]
        stack = self.batch.split(g, rows)
        return stack.squeeze(rows.axis + 1) if stack.shape[rows.axis + 1] == 1 else stack

    def _masked(self, g: Tensor, like: Tensor, rows: Rows, sample: Tensor) -> Tensor:
        return op.Where(op.Equal(self.batch.owners(like, rows), sample), g, 0)

    def _in_turn(self, seeds: Seeds) -> list[Tensor]:
        def of_one(sample: Tensor) -> list[Tensor]:
            own = {
                x: g[sample]
                if (rows := self.roles[x]) is None
                else self._masked(g, x, rows, sample)
                for x, g in seeds.items()
            }
            pairs = zip(self.wrt, map(or_zeros, backward(own, self.wrt), self.wrt), strict=True)
            return [self._own(x, g)[sample] if x in self.own_rows else g for x, g in pairs]

        samples = arange(self.batch.size)
        stacks = Lane(of_one, [TensorInfo(samples.dtype, ())]).in_turn([samples], self.batch.size)
        return list(map(self._with_sizes, stacks))

    def _with_sizes(self, stack: Tensor) -> Tensor:
        """After zero trips, a Loop's stack has lost its dynamic sizes."""
        if stack.facts.shape is None or not all(dim in self.batch.sizes for dim in stack.shape):
            return stack
        return stack.reshape(*(self.batch.sizes[dim] for dim in stack.shape))

    def _by_rows(self, flow: SampleFlow, seeds: Seeds) -> list[Tensor]:
        zero = flow.check()
        if isinstance(zero, Tensor):
            seeds = {x: g + zero.astype(g.dtype) for x, g in seeds.items()}
        stacks = {x: g for x, g in seeds.items() if self.roles[x] is None and x in flow.roles}
        met = (y for meeting in flow.meetings for y in meeting.node.outputs)
        with_rows = [x for x in dict.fromkeys([*met, *self.wrt]) if flow.roles.get(x) is not None]
        found = backward({x: g for x, g in seeds.items() if self.roles[x] is not None}, with_rows)
        cotangents = {x: g for x, g in zip(with_rows, found, strict=True) if g is not None}
        for meeting in flow.meetings:
            if not cotangents.keys().isdisjoint(meeting.node.outputs):
                with setting(name_prefix, f"{meeting.node.label}/grad/"):
                    parts = self._at(meeting, flow, cotangents)
                    for x, stack in zip(meeting.shared, parts, strict=True):
                        stacks[x] = add(stacks[x], stack) if x in stacks else stack
        shared = [x for x in self.wrt if x not in self.own_rows and x not in cotangents]
        results = dict(zip(shared, self._to_weights(stacks, shared), strict=True))
        for x in self.wrt:
            if x in self.own_rows:
                results[x] = self._own(x, or_zeros(cotangents.get(x), x))
            elif (rows := flow.roles.get(x)) is not None and x in cotangents:
                samples = arange(self.batch.size).unsqueeze(*range(1, x.rank + 1))
                results[x] = self._masked(cotangents[x], x, rows, samples)
        return [results[x] for x in self.wrt]

    def _to_weights(self, stacks: Seeds, wrt: Sequence[Tensor]) -> list[Tensor]:
        """Carry the samples' gradients through the nodes that prepare weights."""

        def of_one(*cotangents: Tensor) -> list[Tensor]:
            found = backward(dict(zip(stacks, cotangents, strict=True)), wrt)
            return list(map(or_zeros, found, wrt))

        facts = [TensorInfo(cotangent_type(x), x.facts.shape) for x in stacks]
        return Lane(of_one, facts).batched(list(stacks.values()), self.batch.size)

    def _at(self, meeting: Meeting, flow: SampleFlow, cotangents: Seeds) -> list[Tensor]:
        """Each sample's gradient for the shared sources of one node."""
        node, batch = meeting.node, self.batch
        outputs = {y: rows for y in node.outputs if y in cotangents and (rows := flow.roles[y])}
        if meeting.link is None:

            def masked(sample: Tensor) -> list[Tensor]:
                seeds = {y: self._masked(cotangents[y], y, r, sample) for y, r in outputs.items()}
                found = backward(seeds, meeting.shared, since=node.serial - 1)
                return list(map(or_zeros, found, meeting.shared))

            samples = arange(batch.size)
            stacks = Lane(masked, [TensorInfo(samples.dtype, ())]).in_turn([samples], batch.size)
            return list(map(self._with_sizes, stacks))

        y, rows = next(iter(outputs.items()))
        operands = {}
        for index, (x, axis) in enumerate(zip(node.inputs, meeting.link.inputs, strict=True)):
            if x is not None and axis is not None and x.shape[axis] != 1:
                if x.shape[axis] != y.shape[rows.axis]:  # it may be broadcast
                    x = op.Expand(x, vector(y.size(rows.axis), *[1] * (x.rank - axis - 1)))
                operands[index] = batch.split(x, Rows(axis, rows.outer))
        given = {node.outputs.index(y): batch.split(cotangents[y], r) for y, r in outputs.items()}
        of_one = partial(_gradients_of_one, meeting, list(operands), list(given))
        return vmap(of_one, [*operands.values(), *given.values()], batch.size)


def _gradients_of_one(
    meeting: Meeting, operands: Sequence[int], outputs: Sequence[int], *values: Tensor
) -> list[Tensor]:
    """`values` are one sample's part of those operands, and of those outputs' cotangents."""
    node, inputs = meeting.node, list(meeting.node.inputs)
    for index, value in zip(operands, values, strict=False):
        inputs[index] = value
    given = dict(zip(outputs, values[len(operands) :], strict=True))
    if node.op_type == "Expand":
        inputs[1] = op.Shape(given[0])
    picked = [x in meeting.shared for x in inputs]
    found = pullback(
        lambda *again: Copier({}).copy(replace(node, extends=None), again),
        inputs,
        [given.get(index) for index in range(len(node.outputs))],
        picked,
    )
    totals: dict[Tensor | None, Tensor] = {}
    for x, g in zip(inputs, found, strict=True):
        if g is not None:
            totals[x] = add(totals[x], g) if x in totals else g
    return [or_zeros(totals.get(x), x) for x in meeting.shared]
