"""Each sample's own loss: the loss, with its last sums and means taken over that sample alone."""

from collections.abc import Sequence

from onnx_ops.autodiff.cotangents import or_zeros
from onnx_ops.autodiff.transforms.axis_links import LOSS_OPERATORS, REDUCTIONS
from onnx_ops.autodiff.transforms.batch import Batch, Rows
from onnx_ops.autodiff.transforms.batching import vmap
from onnx_ops.autodiff.transforms.sample_flow import Role
from onnx_ops.autodiff.transforms.sizes import is_guard
from onnx_ops.autodiff.walk import backward
from onnx_ops.errors import GradientError
from onnx_ops.graph.activity import active_tensors
from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.helpers import count_of
from onnx_ops.graph.nodes import Node, Tensor, ancestors, as_tensor, constant, next_serial
from onnx_ops.graph.schemas import ONE_TO_ONE
from onnx_ops.graph.substitute import Copier

_SUMS = frozenset(["ReduceMean", "ReduceSum", *LOSS_OPERATORS])
_LINEAR = ONE_TO_ONE | {"Add", "Concat", "Mean", "Neg", "ReduceMean", "ReduceSum", "Sub", "Sum"}


class SampleLosses:
    """`values` has the loss of each sample.

    `seeds` has its cotangents for the tensors that the last sums read, in the form that `roles`
    says and that `SampleGradients` takes.
    """

    def __init__(self, loss: Tensor, batch: Batch, wrt: Sequence[Tensor]) -> None:
        self._loss, self._batch = loss, batch
        nodes = ancestors([loss])
        self._active = active_tensors(nodes, wrt)
        self._varying = _input_dependent(nodes)
        self._terms: dict[Tensor, Rows] = {}
        self._sizes: dict[Tensor, Tensor] = {}
        self._shared: list[Tensor] = []
        self._head = self._find_head()
        self._refuse_nonlinear()
        terms = [x for x in self._terms if x in self._active]
        self._wanted = [*terms, *(x for x in self._shared if x in self._active)]
        stacks = [batch.split(x, rows) for x, rows in self._terms.items()]
        self.values, *found = vmap(self._of_one, stacks, batch.size)
        self.roles: dict[Tensor, Role] = {x: self._terms.get(x) for x in self._wanted}
        self.seeds = {
            x: batch.merge(g, x, self._terms[x]) if x in self._terms else g
            for x, g in zip(self._wanted, found, strict=True)
        }

    def _find_head(self) -> list[Node]:
        """The nodes from the sums over the batch to the loss."""
        rows, head, seen, pending = self._batch.rows, set[Node](), set[Tensor](), [self._loss]
        while pending:
            if (x := pending.pop()) in seen:
                continue
            seen.add(x)
            node = x.node
            if x not in self._varying or (node is None and x.facts.shape == ()) or is_guard(x):
                self._shared.append(x)
            elif node is None:
                raise _refusal(f"it is not clear where the samples lie in {x}", None)
            elif node.op_type in ("Shape", "Size"):
                if node.input in rows:
                    self._sizes[x] = self._sizes_of_one(node)
                elif node.input in self._batch.fed:
                    raise _refusal(f"it is not clear where the samples lie in {node.input}", node)
                else:
                    self._shared.append(x)
            else:
                head.add(node)
                terms = {source: rows[source] for source in node.sources if source in rows}
                allowed = _SUMS if x in self._active else _SUMS | REDUCTIONS
                if terms and self._batch.dim != 1 and (x in rows or node.op_type not in allowed):
                    raise _refusal("it joins the samples, and is no sum or mean", node)
                self._terms |= terms
                pending += [source for source in node.sources if source not in terms]
        return sorted(head, key=lambda node: node.serial)

    def _sizes_of_one(self, node: Node) -> Tensor:
        sizes = self._batch.sizes_of_one(node.input, self._batch.rows[node.input])
        if node.op_type == "Size":
            return as_tensor(count_of(sizes))
        return vector(*sizes[node.attr("start") : node.attr("end")])

    def _refuse_nonlinear(self) -> None:
        sums = self._active.intersection(self._terms)
        for node in self._head if self._batch.dim != 1 else ():
            reads = [x in sums for x in node.sources]
            if any(reads) and not self._active.isdisjoint(node.outputs):
                is_scaled = reads == [True, False] or (node.op_type, reads) == (
                    "Mul",
                    [False, True],
                )
                is_scaled &= node.op_type in ("Mul", "Div")
                if node.op_type not in _LINEAR | _SUMS and not is_scaled:
                    raise _refusal("it is applied to a sum over the whole batch", node)
                sums.update(node.outputs)

    def _of_one(self, *terms: Tensor) -> list[Tensor]:
        own = dict(zip(self._terms, terms, strict=True))
        own |= {x: op.Identity(x) for x in self._wanted if x not in own}
        since, copier = next_serial(), Copier(own | self._sizes)
        for node in self._head:
            copier.copy(node)
        loss, wrt = copier(self._loss), [own[x] for x in self._wanted]
        found = backward({loss: constant(1, loss.dtype)}, wrt, since=since)
        return [loss, *map(or_zeros, found, wrt)]


def _input_dependent(nodes: Sequence[Node]) -> set[Tensor]:
    found = {x for node in nodes for x in node.sources if x.node is None and x.data is None}
    for node in nodes:
        if not found.isdisjoint(node.sources):
            found.update(node.outputs)
    return found


def _refusal(cause: str, node: Node | None) -> GradientError:
    return GradientError(
        f"{cause}, so the samples have no losses of their own",
        node=None if node is None else str(node),
        remedy="End the loss in a sum or a mean of terms that each belong to one sample",
    )
