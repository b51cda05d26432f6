"""Prove that each sample's cotangent stays in its own rows, and find where those meet weights.

Only the gradient's path matters: masks and indices may be computed in any way.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_ops.autodiff.transforms.axis_links import Link, axis_links
from onnx_ops.autodiff.transforms.batch import Batch, Rows, is_view
from onnx_ops.autodiff.transforms.batching import value_dependent
from onnx_ops.graph.activity import active_tensors, useful_tensors
from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.helpers import fails_if
from onnx_ops.graph.nodes import Body, Node, Tensor, ancestors, as_tensor
from onnx_ops.graph.shapes.symbols import Dim, Symbol

# A tensor's rows, or `None` if all samples share it.
Role = Rows | None


class SamplesMayMixError(Exception):
    """There is no proof that the node keeps the samples apart."""

    def __init__(self, node: Node | None) -> None:
        super().__init__("the model" if node is None else str(node))


@dataclass(frozen=True)
class Meeting:
    """A node whose outputs have rows, and some of whose sources, `shared`, have none.

    With a `link`, the node can be run on one sample.
    """

    node: Node
    shared: list[Tensor]
    link: Link | None


class SampleFlow:
    """The role of each tensor on the path from `wrt` to the keys of `seeds`.

    Raises `SamplesMayMixError`. What only a run can confirm is left to `check`.
    """

    def __init__(self, batch: Batch, seeds: Mapping[Tensor, Role], wrt: Sequence[Tensor]) -> None:
        self.batch, self.nodes = batch, ancestors(seeds)
        self.roles: dict[Tensor, Role] = {}
        self._path = active_tensors(self.nodes, wrt) & useful_tensors(seeds)
        self._fed = set(batch.fed)
        self._of_samples = value_dependent(self.nodes, batch.inputs)
        self._equal: dict[tuple[Dim, Dim], None] = {}
        self._multiples: dict[Dim, None] = {}
        for x, role in seeds.items():
            self._assign(x, role, x.node)
        self.meetings = self._trace(self.nodes)

    @property
    def is_unconditional(self) -> bool:
        return not self._equal and not self._multiples

    def check(self) -> Tensor | int:
        """0, from nodes that stop a run whose sizes are not those that the proof takes."""
        if self.is_unconditional:
            return 0
        sizes, count = self.batch.sizes, op.Max(as_tensor(self.batch.size), 1)
        rests = [as_tensor(sizes[dim]) % count for dim in self._multiples]
        gaps = [as_tensor(sizes[a]) - sizes[b] for a, b in self._equal]
        message = "results for each sample need the same batch size in all inputs and layers"
        return fails_if(vector(*rests, *gaps).astype(np.bool_), message)

    def _assign(self, x: Tensor, role: Role, node: Node | None) -> None:
        if x not in self._path:
            return
        if self.roles.setdefault(x, role) != role or (role is None and x in self._of_samples):
            raise SamplesMayMixError(x.node or node if role is None else node)
        if role is None:
            return
        if x in self.batch.inputs and role != self.batch.rows[x]:
            raise SamplesMayMixError(node)
        dim = x.shape[role.axis]
        if self.batch.share(dim) is None:
            if isinstance(dim, int) or role.outer != 1 or dim not in self.batch.sizes:
                raise SamplesMayMixError(node)
            self._multiples[dim] = None
        elif isinstance(dim, Symbol):
            for factor in [dim] if self.batch.is_batch(dim) else dim.factors:
                if self.batch.is_batch(factor):
                    self._demand_equal(factor, self.batch.dim, node)

    def _demand_equal(self, first: Dim, second: Dim, node: Node | None) -> None:
        if first != second:
            is_static = isinstance(first, int) and isinstance(second, int)
            if is_static or first not in self.batch.sizes or second not in self.batch.sizes:
                raise SamplesMayMixError(node)
            self._equal[first, second] = None

    def _trace(self, nodes: Sequence[Node]) -> list[Meeting]:
        meetings = []
        for node in reversed(nodes):
            roles = {y: self.roles[y] for y in node.outputs if y in self.roles}
            sources = [x for x in dict.fromkeys(node.sources) if x in self._path]
            rows = {y: role for y, role in roles.items() if role is not None}
            if not roles or not sources:
                continue
            link = None
            if not rows:
                for x in sources:
                    self._assign(x, None, node)
                continue
            if len(rows) < len(roles):
                raise SamplesMayMixError(node)
            if is_view(node):
                self._through_view(node, rows[node.output])
            elif links := axis_links(node):
                link = self._through_link(node, links, rows)
            elif not node.domain and node.op_type in ("If", "Loop", "Scan"):
                self._through_control_flow(node, rows)
            elif node.function is not None:
                self._through_function(node, node.function, rows)
            else:
                raise SamplesMayMixError(node)
            if shared := [x for x in sources if x in self.roles and self.roles[x] is None]:
                meetings.append(Meeting(node, shared, link))
        return meetings

    def _through_view(self, node: Node, rows: Rows) -> None:
        found = self.batch.reshaped(rows, node.output, node.input)
        self._assign(node.input, found, node)

    def _through_link(
        self, node: Node, links: Iterable[Link], rows: Mapping[Tensor, Rows]
    ) -> Link | None:
        y, role = next(iter(rows.items()))
        for link in links:
            axes = dict(zip(node.outputs, link.outputs, strict=True))
            if all(Rows(r.axis, role.outer) == r and axes[x] == r.axis for x, r in rows.items()):
                break
        else:
            raise SamplesMayMixError(node)
        length, can_split = y.shape[role.axis], True
        for x, axis in zip(node.inputs, link.inputs, strict=True):
            if x is None or x not in self._path:
                continue
            if axis is None or x.shape[axis] == 1 != length:
                self._assign(x, None, node)
            elif x.shape[axis] == length or x in self._fed or self.batch.is_batch(x.shape[axis]):
                self._demand_equal(x.shape[axis], length, node)
                self._assign(x, Rows(axis, role.outer), node)
            else:  # a weight that may be broadcast
                self._assign(x, None, node)
                can_split = False
        return link if can_split and not node.is_random else None

    def _trace_body(self, body: Body) -> None:
        inputs = [x for x in body.inputs if x.is_float]
        self._path |= active_tensors(body.nodes, [*inputs, *self._path.intersection(body.captures)])
        self._fed |= value_dependent(body.nodes, [*inputs, *self._fed.intersection(body.captures)])
        self._trace(body.nodes)

    def _carry(self, known: Tensor, other: Tensor | None, node: Node, shift: int = 0) -> None:
        """Give `other` the role of `known`, with the axis moved by `shift`."""
        if other is None or known not in self.roles:
            return
        if (role := self.roles[known]) is not None:
            if other.facts.shape is None:
                raise SamplesMayMixError(node)
            self._demand_equal(known.shape[role.axis], other.shape[role.axis + shift], node)
            role = Rows(role.axis + shift, role.outer)
        self._assign(other, role, node)

    def _enter(self, y: Tensor, result: Tensor, node: Node, stacked_at: int | None = None) -> None:
        """Give a body's `result` the role of the node's output `y`."""
        role = self.roles.get(y)
        if result.scope is not node.scope:
            self._path.add(result)
        if role is None or stacked_at is None:
            self._carry(y, result, node)
        elif role.axis == stacked_at % y.rank:
            raise SamplesMayMixError(node)
        else:
            self._carry(y, result, node, -(role.axis > stacked_at % y.rank))

    def _through_function(self, node: Node, body: Body, rows: Mapping[Tensor, Rows]) -> None:
        for y, result in zip(node.outputs, body.outputs, strict=False):
            self._enter(y, result, node)
        self._trace_body(body)
        for formal, x in zip(body.inputs, node.inputs, strict=False):
            self._carry(formal, x, node)

    def _through_control_flow(self, node: Node, rows: Mapping[Tensor, Rows]) -> None:
        if node.op_type == "If":
            for branch in node.bodies:
                self._through_function(node, branch, rows)
            return
        body, first = node.attrs["body"], 2 if node.op_type == "Loop" else 0
        count = len(body.inputs) - first - node.attr("num_scan_inputs", 0)
        states, results = body.inputs[first : first + count], body.outputs[first // 2 :]
        axes = node.attr("scan_output_axes") or [0] * (len(results) - count)
        for y, result, axis in zip(node.outputs, results, [None] * count + [*axes], strict=False):
            self._enter(y, result, node, axis)
        known = -1
        while known < len(self.roles):
            known = len(self.roles)
            self._trace_body(body)
            for state, result in zip(states, results, strict=False):
                self._enter(state, result, node)
        for state, y, x in zip(states, node.outputs, node.inputs[first:], strict=False):
            self._carry(state, x, node)
            self._carry(y, x, node)  # it is the result of zero trips
        sequences = zip(body.inputs[first + count :], node.operands[count:], strict=False)
        for index, (row, x) in enumerate(sequences):
            axis = (node.attr("scan_input_axes") or [0] * (index + 1))[index] % x.rank
            role = self.roles.get(row)
            self._carry(row, x, node, role is not None and role.axis >= axis)
