"""Hold an operator's inputs to its signature: now where sizes are static, else at run time."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from onnx_ops.errors import InputError
from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.helpers import assume_shape, fails_if
from onnx_ops.graph.nodes import Tensor
from onnx_ops.graph.shapes.symbols import Dim, Symbol
from onnx_ops.graph.shapes.tensor_info import DType, TensorInfo
from onnx_ops.ops.framework.signature import (
    VALUE_TYPES,
    Axis,
    Slot,
    Source,
    axis_counts,
    size_sources,
)

Tensors = Mapping[str, Tensor]
Guards = Iterable[Tensor] | Tensors | None


def value_type(slots: Sequence[Slot], types: Mapping[str, DType]) -> DType:
    """The type that the operator computes in. Refuses inputs of a wrong type."""
    first: Slot | None = None
    for slot in slots:
        if (dtype := types.get(slot.name)) is None:
            continue
        if not slot.is_value:
            if dtype != slot.kind and not (slot.kind == "int64" and dtype.kind in "iu"):
                raise InputError(f"{slot.name} must be {slot.kind}, not {dtype}")
        elif dtype not in VALUE_TYPES[slot.kind]:
            allowed = " or ".join(map(str, VALUE_TYPES[slot.kind]))
            raise InputError(f"{slot.name} must be {allowed}, not {dtype}")
        elif dtype != types[(first := first or slot).name]:
            raise InputError(f"{first.name} is {types[first.name]}, but {slot.name} is {dtype}")
    return np.dtype(np.float32) if first is None else types[first.name]


class Layout:
    """What the shapes of the inputs say about the sizes that a signature names."""

    def __init__(self, slots: Sequence[Slot], shapes: Mapping[str, Sequence[Dim]]) -> None:
        self.shapes = shapes
        self.counts = axis_counts(slots, {name: len(shape) for name, shape in shapes.items()})
        self.axes = {s.name: s.spread(self.counts) or [] for s in slots if s.name in shapes}
        self.sources = size_sources(self.axes)

    def proven(self, axis: Axis) -> Dim | None:
        """The size that `axis` must have, if that is static or the very size of an input."""
        if not axis.name:
            return axis.offset
        if (source := self.sources.get(axis.name)) is None:
            return None
        size = self.shapes[source.input][source.index]
        return source.size_of(axis, size) if isinstance(size, int) or axis == source.axis else None

    def unproven(self, slot: Slot, shape: Sequence[Dim]) -> list[tuple[int, Axis]]:
        """The axes that only a run can check. Refuses a shape that is certainly wrong."""
        if (axes := slot.spread(self.counts)) is None:
            return []
        wanted = [self.proven(axis) for axis in axes]
        if len(axes) != len(shape) or any(
            isinstance(a, int) and isinstance(b, int) and a != b
            for a, b in zip(wanted, shape, strict=True)
        ):
            raise InputError(
                f"{self.demand(slot)}, but has the shape {list(shape)}",
                remedy=None if slot.name in self.shapes else "Mend it, or the operator's `outputs`",
            )
        return [
            (index, axis)
            for index, axis in enumerate(axes)
            if wanted[index] != shape[index] and (not axis.name or axis.name in self.sources)
        ]

    def demand(self, slot: Slot) -> str:
        axes = slot.spread(self.counts) or []
        sources = dict.fromkeys(self.sources[a.name] for a in axes if a.name in self.sources)
        origins = [
            f"{s.axis} is axis {s.index} of {s.input}" for s in sources if s.input != slot.name
        ]
        where = f", where {' and '.join(origins)}" if origins else ""
        return f"{slot.name} must have the shape [{','.join(map(str, axes))}]{where}"

    def facts(self, slot: Slot, dtype: DType) -> TensorInfo:
        """What is known of an output."""
        if (axes := slot.spread(self.counts)) is None:
            return TensorInfo(slot.dtype(dtype))
        dims = [self.proven(axis) for axis in axes]
        return TensorInfo(
            slot.dtype(dtype), tuple(Symbol() if dim is None else dim for dim in dims)
        )


def layout_of(slots: Sequence[Slot], tensors: Tensors) -> Layout:
    """An input's rank may be unknown only if the signature says nothing about its axes."""
    free = {slot.name for slot in slots if [axis.is_several for axis in slot.axes] == [True]}
    return Layout(
        slots,
        {n: x.shape for n, x in tensors.items() if x.facts.shape is not None or n not in free},
    )


def with_checked_shapes(
    operator: str, slots: Sequence[Slot], tensors: Tensors
) -> dict[str, Tensor]:
    """The inputs, of which any that could have a wrong size waits for its check."""
    layout = layout_of(slots, tensors)

    def wanted_size(axis: Axis) -> int | Tensor:
        source: Source | None = layout.sources.get(axis.name)
        if source is None:
            return axis.offset
        size: int | Tensor = source.size_of(axis, tensors[source.input].size(source.index))
        return size

    checked = dict(tensors)
    for slot in slots:
        if slot.name in layout.shapes and (axes := layout.unproven(slot, layout.shapes[slot.name])):
            x = tensors[slot.name]
            have = vector(*(x.size(index) for index, _ in axes))
            want = vector(*(wanted_size(axis) for _, axis in axes))
            zero = fails_if(~op.Equal(have, want), f"{operator}: {layout.demand(slot)}")
            shape = list(x.shape)
            for index, axis in axes:
                if (size := layout.proven(axis)) is not None and isinstance(shape[index], Symbol):
                    shape[index] = size
            checked[slot.name] = assume_shape(_after(zero, x), tuple(shape))
    return {
        slot.name: checked[slot.name].astype(np.int64)
        if slot.kind == "int64"
        else checked[slot.name]
        for slot in slots
        if slot.name in checked
    }


def behind_guards(slots: Sequence[Slot], tensors: Tensors, guards: Guards) -> dict[str, Tensor]:
    """The inputs, of which the indices (or else all) wait until every guard has passed."""
    if isinstance(guards, Mapping):
        return {**tensors, **guards}
    if not (zeros := list(guards or ())):
        return dict(tensors)
    zero = reduce(Tensor.__add__, zeros)
    indices = [slot.name for slot in slots if slot.kind == "int64" and slot.name in tensors]
    return {**tensors, **{name: _after(zero, tensors[name]) for name in indices or tensors}}


def _after(zero: Tensor, x: Tensor) -> Tensor:
    """`x`, once `zero` is computed. Reshape spares large tensors a copy."""
    if x.dtype == np.int64:
        return x + zero
    if x.facts.shape == ():
        return (x.reshape(zero + 1)).squeeze(0)
    return assume_shape(op.Reshape(x, op.Shape(x) + zero, allowzero=1), x.facts.shape)
