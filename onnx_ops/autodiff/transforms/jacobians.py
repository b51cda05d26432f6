"""Jacobians: forward or reverse mode, batched over a basis."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from onnx_ops.autodiff.cotangents import or_zeros
from onnx_ops.autodiff.transforms.batch import Batch, Rows
from onnx_ops.autodiff.transforms.batching import Lane, LaneFunction
from onnx_ops.autodiff.transforms.forward_mode import tangents
from onnx_ops.autodiff.transforms.per_sample import SampleGradients
from onnx_ops.autodiff.transforms.sizes import SizeTable, estimate
from onnx_ops.autodiff.walk import backward
from onnx_ops.errors import GradientError, InputError
from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.control import loop
from onnx_ops.graph.helpers import arange, assume_shape, count_of
from onnx_ops.graph.nodes import Size, Tensor, ancestors, as_tensor
from onnx_ops.graph.shapes.symbols import Shape
from onnx_ops.graph.shapes.tensor_info import DType, TensorInfo

Mode = Literal["auto", "forward", "reverse"]

MAX_ELEMENTS = 2**28
# The basis is taken in parts, so that no tensor on the way has many more elements than this.
_PART_ELEMENTS = 2**22


class Jacobians:
    """The Jacobians of `of` for the tensors in `wrt`. `mode` becomes the one that was used."""

    def __init__(self, of: Tensor, wrt: Mapping[str, Tensor], mode: Mode, limit: int) -> None:
        self.of, self.wrt, self.mode, self.limit = of, dict(wrt), mode, limit
        nodes = ancestors([of, *wrt.values()])
        tensors = (x for node in nodes for x in (*node.sources, *node.outputs))
        self.sizes = SizeTable([*tensors, of, *wrt.values()])
        self.sample_axes: dict[Tensor, int] = {}
        self.samples_mix = False

    def whole(self, batch: Batch | None) -> list[Tensor]:
        """Each shaped `of.shape + x.shape`. If samples stay apart, only their blocks take work."""
        shapes = [(*self.of.shape, *x.shape) for x in self.wrt.values()]
        zero = self._checked_size(shapes)
        if batch is not None and (gradients := self._if_block_diagonal(batch)) is not None:
            blocks = self._blocks(gradients, zero)
            pairs = zip(self.wrt.values(), blocks, strict=True)
            found = [self._on_diagonal(block, x, gradients) for x, block in pairs]
        else:
            wrt = list(self.wrt.values())
            found = self._by_cheaper_mode(
                self.of.shape,
                [x.shape for x in wrt],
                lambda g: list(map(or_zeros, backward({self.of: g}, wrt), wrt)),
                [lambda v, x=x: tangents([self.of], {x: v}) for x in wrt],
                zero,
                leading=0,
            )
        return list(map(self._shaped, found, shapes))

    def per_sample(self, batch: Batch, name: str) -> list[Tensor]:
        """For each sample, the Jacobian of its part of `of`, which has this name."""
        self.sample_axes[self.of] = batch.whole_axis(self.of, name)
        for key, x in self.wrt.items():
            if x in batch.fed and x in batch.rows:
                batch.whole_axis(x, key)
        gradients = SampleGradients(batch, {self.of: batch.rows[self.of]}, [*self.wrt.values()])
        gradients.warn_of_mixing()
        self.samples_mix = gradients.obstacle is not None
        self.sample_axes |= {x: rows.axis for x, rows in gradients.own_rows.items()}
        own = _of_one(self.of, batch.rows[self.of])
        rest = (_of_one(x, gradients.own_rows.get(x)) for x in self.wrt.values())
        shapes = [(batch.dim, *own, *shape) for shape in rest]
        found = self._blocks(gradients, self._checked_size(shapes))
        return list(map(self._shaped, found, shapes))

    def _shaped(self, x: Tensor, shape: Shape) -> Tensor:
        return assume_shape(x.reshape(*(self.sizes[dim] for dim in shape)), shape)

    def _checked_size(self, shapes: Sequence[Shape]) -> Size:
        """0, from nodes that stop a run whose results would be too large."""
        remedy = "Raise `max_elements`, or ask for less: one block a sample, or a product by `jvp`"
        if (least := sum(estimate(shape, 1) for shape in shapes)) > self.limit:
            is_static = all(isinstance(dim, int) for shape in shapes for dim in shape)
            name, largest = max(zip(self.wrt, shapes, strict=True), key=lambda p: estimate(p[1], 1))
            raise InputError(
                f"the result would have {'' if is_static else 'at least '}{least:,} elements "
                f"({least * self.of.dtype.itemsize / 1e9:.3g} GB), and the limit is "
                f"{self.limit:,}. The Jacobian for {name!r} is {list(largest)}",
                remedy=remedy,
            )
        total = sum(count_of(self.sizes[dim] for dim in shape) for shape in shapes)
        if isinstance(total, int):
            return 0
        # onnxruntime reports a failed Reshape with its name and the requested shape.
        zero = op.Reshape(as_tensor([0]), vector(op.Where(total > self.limit, total, 1)))
        assert zero.node is not None
        zero.node.name = (
            f"the Jacobian would have more than {self.limit:,} elements: their number is the "
            f"requested shape. {remedy}"
        )
        return zero.sum()

    def _if_block_diagonal(self, batch: Batch) -> SampleGradients | None:
        if (rows := batch.rows.get(self.of)) is None or batch.dim == 1:
            return None
        gradients = SampleGradients(batch, {self.of: rows}, [*self.wrt.values()])
        placed = {self.of: rows} | gradients.own_rows
        flow = gradients.flow
        is_proven = flow is not None and flow.is_unconditional and not flow.meetings
        is_whole = all(x.shape[rows.axis] == batch.dim for x, rows in placed.items())
        if is_proven and is_whole and all(x in gradients.own_rows for x in self.wrt.values()):
            return gradients
        return None

    def _on_diagonal(self, blocks: Tensor, x: Tensor, gradients: SampleGradients) -> Tensor:
        batch, rows = gradients.batch, gradients.own_rows[x]
        of_rows = batch.rows[self.of]
        ahead, behind = (count_of(part) for part in _around(self.of, of_rows.axis))
        before, after = (count_of(part) for part in _around(x, rows.axis))
        blocks = blocks.reshape(batch.size, ahead, count_of([behind, before]), 1, after)
        samples = arange(batch.size)
        is_own = op.Equal(samples.unsqueeze(1, 2, 3), samples.unsqueeze(1))
        return op.Where(is_own, blocks.swapaxes(0, 1), 0)

    def _blocks(self, gradients: SampleGradients, zero: Size) -> list[Tensor]:
        """One seed serves all samples, as each one's answer stays in its own rows."""
        batch, of_rows, wrt = gradients.batch, gradients.batch.rows[self.of], gradients.wrt

        def in_all_samples(seed: Tensor, x: Tensor, rows: Rows | None) -> Tensor:
            if rows is None:
                return seed
            return assume_shape(op.Expand(seed.unsqueeze(rows.axis), op.Shape(x)), x.shape)

        def forward(x: Tensor) -> LaneFunction:
            def push(seed: Tensor) -> list[Tensor]:
                if gradients.obstacle is not None and x in gradients.own_rows:
                    raise GradientError(
                        f"{gradients.obstacle} may mix the samples, so blocks need reverse mode"
                    )
                if gradients.flow is not None and isinstance(
                    check := gradients.flow.check(), Tensor
                ):
                    seed = seed + check.astype(seed.dtype)
                moved = in_all_samples(seed, x, gradients.own_rows.get(x))
                (change,) = tangents([self.of], {x: moved})
                return [batch.split(change, of_rows).squeeze(of_rows.axis + 1)]

            return push

        return self._by_cheaper_mode(
            _of_one(self.of, of_rows),
            [_of_one(x, gradients.own_rows.get(x)) for x in wrt],
            lambda seed: gradients({self.of: in_all_samples(seed, self.of, of_rows)}),
            list(map(forward, wrt)),
            zero,
            leading=1,
        )

    def _by_cheaper_mode(
        self,
        of: Shape,
        wrt: Sequence[Shape],
        pull: LaneFunction,
        pushes: Sequence[LaneFunction],
        zero: Size,
        leading: int,
    ) -> list[Tensor]:
        """Results whose elements are in the order of `leading` axes of samples, `of` and `wrt`."""
        is_fewer = sum(map(estimate, wrt)) < estimate(of)
        if self.mode == "forward" or (self.mode == "auto" and is_fewer):
            try:
                found = []
                for x, shape, push in zip(self.wrt.values(), wrt, pushes, strict=True):
                    (stack,) = self._over_basis(push, shape, x.dtype, zero)
                    found.append(stack.transpose(*range(1, stack.rank), 0))
                self.mode = "forward"
                return found
            except GradientError:
                if self.mode == "forward":
                    raise
        self.mode = "reverse"
        stacks = self._over_basis(pull, of, self.of.dtype, zero)
        return [stack.swapaxes(0, leading) for stack in stacks]

    def _over_basis(
        self, function: LaneFunction, shape: Shape, dtype: DType, zero: Size
    ) -> list[Tensor]:
        """The results of a linear `function` for each unit tensor of `shape`, stacked."""
        lane, sizes = Lane(function, [TensorInfo(dtype, shape)]), [self.sizes[d] for d in shape]
        count = count_of(sizes)

        def of_units(start: Size, length: Size) -> list[Tensor]:
            units = op.Equal((arange(length) + start).unsqueeze(1), arange(count)).astype(dtype)
            return lane.batched([units.reshape(length, *sizes)], length)

        shapes = (x.shape for x in lane.values if x.facts.shape is not None)
        largest = max((s for s in shapes if all(dim in self.sizes for dim in s)), key=estimate)
        if isinstance(count, int) and (count == 1 or count * estimate(largest) <= _PART_ELEMENTS):
            return of_units(zero, count)
        trips, length = _parts(count, count_of(self.sizes[dim] for dim in largest))
        stacks = loop(lambda trip: of_units(trip * length, length), as_tensor(trips) + zero, [])
        return [x.reshape(count_of([trips, length]), *x.sizes()[2:])[:count] for x in stacks]


def _parts(count: Size, elements: Size) -> tuple[Size, Size]:
    """The number and the length of equal parts that cover `count` lanes of that many elements."""
    if isinstance(count, int) and isinstance(elements, int):
        trips = max(1, math.ceil(count / max(1, _PART_ELEMENTS // max(1, elements))))
        return trips, max(1, math.ceil(count / trips))
    count = op.Max(as_tensor(count), 1)
    most = op.Max(op.Div(as_tensor(_PART_ELEMENTS), op.Max(as_tensor(elements), 1)), 1)
    parts = op.Div(count + most - 1, most)
    return parts, op.Div(count + parts - 1, parts)


def _of_one(x: Tensor, rows: Rows | None) -> Shape:
    return x.shape if rows is None else (*x.shape[: rows.axis], *x.shape[rows.axis + 1 :])


def _around(x: Tensor, axis: int) -> tuple[list[Size], list[Size]]:
    sizes = x.sizes()
    return sizes[:axis], sizes[axis + 1 :]
