"""Where the samples of a batch lie in each tensor, and that tensor taken apart by sample.

What is found here is evidence. `sample_flow` proves that samples stay apart, or says where not.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnx_ops.autodiff.transforms.axis_links import Axes, axis_links
from onnx_ops.autodiff.transforms.batched_forms import moved_first
from onnx_ops.autodiff.transforms.batching import value_dependent
from onnx_ops.autodiff.transforms.sizes import SizeTable
from onnx_ops.errors import InputError
from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.helpers import arange, assume_shape, count_of
from onnx_ops.graph.nodes import Node, Size, Tensor, ancestors
from onnx_ops.graph.schemas import VIEWS
from onnx_ops.graph.shapes.symbols import BATCH_NAME, Dim, Symbol, product, quotient


@dataclass(frozen=True)
class Rows:
    """The samples lie along `axis`, which may be several merged: (`outer`, samples, the rest)."""

    axis: int
    outer: Dim = 1


def is_view(node: Node) -> bool:
    return not node.domain and node.op_type in VIEWS - {"Identity"}


class Batch:
    """The batch of the graph that computes `outputs` from `inputs`.

    It is the first input axis with a name such as "batch", or else the first axis of the first
    input. `axis` picks another axis of the first input. `labels` has the names that a file gives
    to the axes of its outputs, which count where the nodes do not show the way of the samples.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        axis: int | None,
        labels: Mapping[Tensor, Sequence[str]],
    ) -> None:
        fed = [x for x in inputs if x.data is None]
        ranked = [x for x in fed if x.facts.shape]
        self.rows = _stated_axes(ranked, axis)
        first, rows = next(iter(self.rows.items()))
        self.size, self.dim = first.size(rows.axis), first.shape[rows.axis]
        self._symbols = {x.shape[rows.axis] for x, rows in self.rows.items()}
        nodes = ancestors(outputs)
        self.sizes = SizeTable(
            [*fed, *(x for node in nodes for x in (*node.sources, *node.outputs))]
        )
        self.fed = value_dependent(nodes, fed)
        self._spread_forward(nodes)
        for y, names in labels.items():
            is_named = len(names) == len(y.facts.shape or ()) and names.count(str(self.dim)) == 1
            if is_named and y not in self.rows and self.dim != 1:
                self.rows[y] = Rows(names.index(str(self.dim)))
        self._spread_back(nodes)
        for x in ranked:
            if x not in self.rows and _same_name(x.shape[0], self.dim):
                self.rows[x] = Rows(0)
        self.inputs = [x for x in ranked if x in self.rows]
        self._symbols |= {x.shape[self.rows[x].axis] for x in self.inputs if self._is_plain(x)}
        self._spread_forward(nodes)
        self._shares: dict[Dim, Dim] = {}

    def _is_plain(self, x: Tensor) -> bool:
        return self.rows[x].outer == 1 and _same_name(x.shape[self.rows[x].axis], self.dim)

    def is_batch(self, dim: Dim) -> bool:
        """Whether it is the batch's size, if the inputs agree on that."""
        if isinstance(dim, int):
            return dim == self.dim
        return dim in self._symbols or dim.broadcast_of <= self._symbols

    def rows_of(self, x: Tensor, name: str) -> Rows:
        if x not in self.rows:
            raise InputError(
                f"cannot tell along which axis of {name!r} the samples lie",
                remedy="Choose a tensor that has a batch axis, or say which axis of the first "
                "input is the batch: `batch_axis`, or --batch-axis",
            )
        return self.rows[x]

    def whole_axis(self, x: Tensor, name: str) -> int:
        """The axis of `x` that has one position for each sample. A run checks that it does."""
        rows = self.rows_of(x, name)
        dim = x.shape[rows.axis]
        is_unknown = isinstance(dim, Symbol) and dim.factors == (dim,) and rows.outer == 1
        if not self.is_batch(dim) and not is_unknown:
            raise InputError(f"axis {rows.axis} of {name!r} merges the batch with another axis")
        self._symbols.add(dim)
        return rows.axis

    def reshaped(self, rows: Rows, source: Tensor, target: Tensor) -> Rows | None:
        """Where the samples of `source` lie in `target`, the same elements in another shape."""
        if source.facts.shape is None or target.facts.shape is None:
            return None
        ahead = [*source.shape[: rows.axis], rows.outer]
        for axis, dim in enumerate(target.shape):
            if (outer := quotient(ahead, target.shape[:axis])) is None:
                return None
            if self.is_batch(dim) and outer == 1:
                return Rows(axis)
            if quotient([outer], [dim]) is None:
                return Rows(axis, outer) if self.dim != 1 and self._may_hold(dim, outer) else None
        return None

    def _may_hold(self, dim: Dim, outer: Dim) -> bool:
        if (rest := quotient([dim], [outer])) is None:
            return False
        if isinstance(rest, int):
            return isinstance(self.dim, int) and self.dim > 0 and rest % self.dim == 0
        return outer == 1 or self.share(rest) is not None

    def share(self, dim: Dim) -> Dim | None:
        """`dim` over the batch's size, if it is a proven multiple of that."""
        if self.is_batch(dim):
            return 1
        factors = [] if isinstance(dim, int) else filter(self.is_batch, dim.factors)
        return quotient([dim], [next(iter(factors), self.dim)])

    def _spread_forward(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op_type not in ("Shape", "Size"):
                for y, rows in self._of_outputs(node):
                    self.rows.setdefault(y, rows)

    def _of_outputs(self, node: Node) -> Iterator[tuple[Tensor, Rows]]:
        """The strongest evidence comes first."""
        placed = [x for x in node.sources if x in self.rows]
        reshapes = is_view(node) and node.input in placed
        if reshapes and (rows := self.reshaped(self.rows[node.input], node.input, node.output)):
            yield node.output, rows
        links = axis_links(node) if placed else []
        for link in links:
            yield from self._along(node.inputs, link.inputs, node.outputs, link.outputs)
        for y in (y for y in node.outputs if y.facts.shape and y not in self.rows):
            axes = [axis for axis, dim in enumerate(y.shape) if self.is_batch(dim)]
            yield from ((y, self.rows[x]) for x in placed if x.facts.shape == y.shape)
            if isinstance(self.dim, int) and (links or not placed):
                continue  # an equal number is no evidence where the operator is understood
            if len(axes) == 1 or (axes and self.dim == 1):
                yield y, Rows(axes[0])
            yield from ((y, self.rows[x]) for x in placed if self.rows[x] in map(Rows, axes))

    def _spread_back(self, nodes: Sequence[Node]) -> None:
        """Other inputs, such as labels and initial states, have theirs where they meet the rest."""
        for node in reversed(nodes):
            found: list[tuple[Tensor, Rows | None]] = []
            if is_view(node) and node.output in self.rows:
                found = [
                    (node.input, self.reshaped(self.rows[node.output], node.output, node.input))
                ]
            elif any(x in self.fed and x not in self.rows for x in node.operands):
                for link in axis_links(node):
                    found += self._along(node.outputs, link.outputs, node.inputs, link.inputs)
            for x, rows in found:
                if rows is not None and x in self.fed:
                    self.rows.setdefault(x, rows)

    def _along(
        self, near: Sequence[Tensor | None], at: Axes, far: Sequence[Tensor | None], far_at: Axes
    ) -> Iterator[tuple[Tensor, Rows]]:
        """Those of `far` that a link gives the samples of one of `near`."""
        for x, axis in zip(near, at, strict=True):
            if x is not None and x in self.rows and self.rows[x].axis == axis:
                for y, other in zip(far, far_at, strict=True):
                    if y is None or other is None:
                        continue
                    if y.shape[other] != 1 or self.dim == 1:
                        yield y, Rows(other, self.rows[x].outer)

    def _merged_sizes(self, x: Tensor, rows: Rows) -> tuple[Size, Size]:
        """The lengths that the axis of the samples has merged in front of them, and behind."""
        outer, dim = self.sizes[rows.outer], x.shape[rows.axis]
        inner = None if (share := self.share(dim)) is None else quotient([share], [rows.outer])
        if inner is not None and inner in self.sizes:
            return outer, self.sizes[inner]
        groups = count_of([outer, self.size])
        return outer, op.Div(x.size(rows.axis), op.Max(groups, vector(1)[0]))

    def sizes_of_one(self, x: Tensor, rows: Rows) -> list[Size]:
        """The sizes of `x` in a batch of one sample."""
        sizes = x.sizes()
        sizes[rows.axis] = count_of(self._merged_sizes(x, rows))
        return sizes

    def split(self, x: Tensor, rows: Rows) -> Tensor:
        """A stack that has for each sample what `x` is in a batch of that sample alone."""
        axis, sizes, dim = rows.axis, x.sizes(), x.shape[rows.axis]
        outer, inner = self._merged_sizes(x, rows)
        stack = x
        if rows.outer != 1:
            stack = x.reshape(*sizes[:axis], outer, self.size, inner, *sizes[axis + 1 :])
            stack = moved_first(stack, axis + 1)
        elif product(x.shape[:axis]) != 1:
            stack = moved_first(
                x.reshape(*sizes[:axis], self.size, inner, *sizes[axis + 1 :]), axis
            )
        share = self._shares.setdefault(dim, self.share(dim) or Symbol())
        shape = (self.dim, *x.shape[:axis], share, *x.shape[axis + 1 :])
        return assume_shape(stack.reshape(self.size, *self.sizes_of_one(x, rows)), shape)

    def merge(self, stack: Tensor, like: Tensor, rows: Rows) -> Tensor:
        """The reverse of `split(like, rows)`."""
        axis, sizes = rows.axis, like.sizes()
        if product([*like.shape[:axis], rows.outer]) != 1:
            outer, _ = self._merged_sizes(like, rows)
            ahead = count_of([*sizes[:axis], outer])
            behind = count_of([self._merged_sizes(like, rows)[1], *sizes[axis + 1 :]])
            stack = stack.reshape(self.size, ahead, behind).swapaxes(0, 1)
        return assume_shape(stack.reshape(*sizes), like.shape)

    def owners(self, x: Tensor, rows: Rows) -> Tensor:
        """Each element's sample, in a shape that broadcasts against `x`."""
        outer, inner = self._merged_sizes(x, rows)
        numbers = op.Expand(arange(self.size).unsqueeze(1), vector(outer, 1, inner))
        return numbers.reshape(x.size(rows.axis), *[1] * (x.rank - rows.axis - 1))


def _stated_axes(inputs: Sequence[Tensor], axis: int | None) -> dict[Tensor, Rows]:
    if not inputs:
        raise InputError("the model has no input with a batch axis")
    if axis is not None:
        if not isinstance(axis, int) or not -inputs[0].rank <= axis < inputs[0].rank:
            raise InputError(f"the batch axis is {axis!r}, but the first input is {inputs[0]}")
        return {inputs[0]: Rows(axis % inputs[0].rank)}
    named = {}
    for x in inputs:
        if axes := [axis for axis, dim in enumerate(x.shape) if BATCH_NAME.search(str(dim))]:
            named[x] = Rows(axes[0])
    return named or {inputs[0]: Rows(0)}


def _same_name(first: Dim, second: Dim) -> bool:
    """Whether two input axes are declared alike. One without a name is like any dynamic one."""
    if isinstance(first, int) or isinstance(second, int):
        return first == second
    return None in (first.label, second.label) or first.label == second.label
