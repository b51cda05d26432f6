"""Make valid inputs of chosen sizes."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from onnx_ops.errors import InputError, OnnxOpsError
from onnx_ops.graph.shapes.symbols import BATCH_NAME
from onnx_ops.validation.inputs.caches import first_prompt
from onnx_ops.validation.inputs.purposes import Purpose, purposes
from onnx_ops.validation.model_under_test import Arrays, ModelUnderTest

MAX_GENERATED_ELEMENTS = 2**26

# What a dynamic axis counts. "bounds" is the axis of offsets, one longer than the batch.
AxisKind = Literal["batch", "bounds", "labels", "label rows", "extent"]
Sizes = Mapping[str, int]


class CannotGenerate(OnnxOpsError):
    """An input is of a kind that only the user can supply."""


def axis_names(value: ir.Value) -> list[int | str]:
    """Each static size, or the axis's name. One without a name is called `<input>.<axis>`."""

    def name(index: int, dim: Any) -> int | str:
        if isinstance(dim, int) and dim >= 0:
            return dim
        unnamed = isinstance(dim, int) or dim.value in (None, "", "?", "-1", "None")
        return f"{value.name}.{index}" if unnamed else str(dim.value)

    dims = [-1, -1] if value.shape is None else value.shape
    return [name(index, dim) for index, dim in enumerate(dims)]


class Generator:
    """`axes` has the kind of each dynamic axis, by name. With `positive`, floats lie in (0, 1).

    `chosen` are the axes whose sizes the user sets, or `None` if given arrays set them all.
    """

    def __init__(self, tested: ModelUnderTest, chosen: Collection[str] | None = None) -> None:
        self.tested, self.purposes, self.positive = tested, purposes(tested.model), False
        self.inputs = {str(x.name): x for x in tested.model.graph.inputs if x.name in self.purposes}
        self.shapes = {
            name: axis_names(self.inputs[name])
            for name, purpose in self.purposes.items()
            if purpose.kind != "cotangent"
        }
        if chosen is not None:
            self.shapes |= first_prompt(tested.model, self.shapes, chosen)
        self.axes: dict[str, AxisKind] = {}
        # Lengths and offsets come first: they show best which axis is the batch.
        for name in sorted(self.shapes, key=lambda name: self.purposes[name].partner is None):
            for index, axis in enumerate(self.shapes[name]):
                if isinstance(axis, str) and axis not in self.axes:
                    self.axes[axis] = self._axis_kind(name, index)

    def _axis_kind(self, name: str, index: int) -> AxisKind:
        purpose, shape = self.purposes[name], self.shapes[name]
        if purpose.kind == "offsets":
            return "bounds"
        if index == 0 and Purpose("offsets", name) in self.purposes.values():
            return (
                "label rows" if purpose.kind == "labels" and purpose.blank is not None else "extent"
            )
        batches = [
            a for a in map(str, shape) if BATCH_NAME.search(a) or self.axes.get(a) == "batch"
        ]
        if shape[index] == (batches or shape)[0]:
            return "batch"
        return "labels" if purpose.kind == "labels" and purpose.blank is not None else "extent"

    def elements(self, sizes: Sizes) -> int:
        return sum(math.prod(self._shape(name, sizes)) for name in self.shapes)

    def sizes_of(self, feeds: Arrays) -> dict[str, int]:
        """The sizes that arrays give to the axes."""
        return {
            axis: size
            for name in self.shapes.keys() & feeds.keys()
            if isinstance(feeds[name], np.ndarray)
            for axis, size in zip(self.shapes[name], feeds[name].shape, strict=False)
            if isinstance(axis, str)
        }

    def feeds(self, sizes: Sizes, given: Arrays | None = None) -> Arrays:
        """`given`, and the inputs that it lacks."""
        feeds, rng = dict(given or {}), np.random.default_rng([0, *sizes.values()])
        missing = {name: purpose for name, purpose in self.purposes.items() if name not in feeds}
        shapes = {name: self._shape(name, sizes) for name in self.shapes}
        self.refuse_large(sizes, missing.keys() & shapes.keys())
        for name, purpose in sorted(missing.items(), key=lambda item: item[1].kind == "cotangent"):
            value = self.inputs[name]
            if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
                raise CannotGenerate(f"the input {name!r} is not a tensor of numbers")
            if purpose.kind == "cotangent":
                drawn = rng.standard_normal(self._shape_of_tensor(str(purpose.partner), feeds))
                drawn *= 1 if value.type.dtype.is_floating_point() else 4
            elif purpose.kind == "offsets":
                drawn = _offsets(shapes[name], (shapes.get(str(purpose.partner)) or [0])[0], rng)
            elif purpose.kind == "lengths":
                drawn = _lengths(shapes[name], self._longest(purpose.partner, shapes), rng)
            else:
                drawn = self._values(purpose, shapes[name], value.type.dtype, rng)
            feeds[name] = np.asarray(drawn).astype(value.type.dtype.numpy())
        return feeds

    def _shape_of_tensor(self, name: str, feeds: Arrays) -> tuple[int, ...]:
        """That of an input, a weight or an output."""
        if name in feeds:
            return np.shape(feeds[name])
        if (stored := self.tested.evaluator.value(name).const_value) is not None:
            return tuple(stored.shape.numpy())
        return np.shape(self.tested.part([name], feeds)[name])

    def refuse_large(self, sizes: Sizes, names: Iterable[str]) -> None:
        total = sum(math.prod(max(1, size) for size in self._shape(n, sizes)) for n in names)
        if total > MAX_GENERATED_ELEMENTS:
            raise InputError(
                f"its inputs would have {total:,} elements, and at most "
                f"{MAX_GENERATED_ELEMENTS:,} are generated",
                remedy="Supply them with --inputs, or choose smaller sizes with --dim",
            )

    def _shape(self, name: str, sizes: Sizes) -> list[int]:
        return [axis if isinstance(axis, int) else sizes[axis] for axis in self.shapes[name]]

    def _longest(self, partner: str | None, shapes: Mapping[str, list[int]]) -> int:
        """The partner's time axis: a dynamic one that is not the batch, else its second."""
        if partner is None:
            return 3
        pairs = zip(self.shapes[partner], shapes[partner], strict=True)
        dynamic = [size for axis, size in pairs if self.axes.get(str(axis), "batch") != "batch"]
        return min(dynamic or shapes[partner][1:2] or [3])

    def _values(
        self, purpose: Purpose, shape: list[int], dtype: ir.DataType, rng: np.random.Generator
    ) -> Any:
        if purpose.kind == "mask":
            mask = np.ones(shape)
            if len(shape) > 1 and shape[-1] > 2:  # padding, in every sample but the first
                mask[1:, ..., -1] = 0
            return mask
        if dtype.is_floating_point():
            positive = self.positive or purpose.kind == "fractions"
            return rng.uniform(0.1, 0.9, shape) if positive else rng.standard_normal(shape)
        if purpose.blank is not None:
            classes = [
                label for label in range(min(purpose.limit or 3, 1000)) if label != purpose.blank
            ]
            return rng.choice(classes or [0], shape)
        if dtype == ir.DataType.UINT8 and purpose.limit is None:
            return rng.integers(0, 256, shape)
        low = int(self.positive and purpose.limit is None)
        return rng.integers(low, low + (purpose.limit or 2), shape)


def _lengths(shape: list[int], longest: int, rng: np.random.Generator) -> Any:
    lengths = rng.integers(longest // 2, max(longest, 1), shape) + (longest == 1)
    np.asarray(lengths).flat[:1] = longest
    return lengths if shape else longest


def _offsets(shape: list[int], rows: int, rng: np.random.Generator) -> Any:
    """Uneven sequences that are all long enough for their labels."""
    count = math.prod(shape)
    offsets = np.linspace(0, rows, count)
    offsets[1:-1] += rng.uniform(-0.3, 0.3, max(count - 2, 0)) * rows / max(count, 1)
    return offsets.round().reshape(shape)
