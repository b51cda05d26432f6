"""NumPy's operators, methods and indexing, spelled as standard ONNX operators."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from onnx_ops.errors import GraphError
from onnx_ops.graph.shapes.symbols import Shape
from onnx_ops.graph.shapes.tensor_info import Array, DType, TensorInfo, element_type, is_float

END = 2**63 - 1

Numbers = float | Array | Sequence[Any]
Axes = int | Sequence[int] | None


class NumpySyntax:
    """The methods of `Tensor`. They need only its `facts`, and a way to make literals and nodes."""

    __array_ufunc__ = None  # so that `array + tensor` reaches __radd__
    facts: TensorInfo

    @classmethod
    @abstractmethod
    def _literal(cls, value: Any, dtype: DTypeLike | None = None) -> Self:
        """`value` itself if it is a tensor, else a literal."""

    @classmethod
    @abstractmethod
    def _op(cls, op_type: str, *operands: Self | Numbers, **attrs: Any) -> Self:
        """The first output of a new standard node."""

    @classmethod
    def _vector(cls, *sizes: int | Self) -> Self:
        if all(not isinstance(size, cls) for size in sizes):
            return cls._literal(list(sizes), np.int64)
        parts = [
            (size.unsqueeze(0) if size.rank == 0 else size).astype(np.int64)
            if isinstance(size, cls)
            else cls._literal([size], np.int64)
            for size in sizes
        ]
        return parts[0] if len(parts) == 1 else cls._op("Concat", *parts, axis=0)

    @property
    def dtype(self) -> DType:
        if self.facts.dtype is None:
            raise GraphError(f"the type of {self} is not known", remedy="Declare it in the model")
        return self.facts.dtype

    @property
    def shape(self) -> Shape:
        """Each size is an `int`, or a `Symbol` if it is known only at run time."""
        if self.facts.shape is None:
            raise GraphError(f"the rank of {self} is not known", remedy="Declare it in the model")
        return self.facts.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return is_float(self.facts.dtype)

    def size(self, axis: int) -> int | Self:
        """The length of an axis: an `int` if it is static, else a 0-D tensor."""
        if self.facts.shape is not None:
            if not -self.rank <= axis < self.rank:
                raise GraphError(f"{self} has no axis {axis}")
            if isinstance(dim := self.shape[axis], int):
                return dim
        return self._op("Gather", self._op("Shape", self), axis)

    def sizes(self) -> list[int | Self]:
        return [self.size(axis) for axis in range(self.rank)]

    def astype(self, dtype: DTypeLike) -> Self:
        same = self.facts.dtype is not None and self.dtype == np.dtype(dtype)
        return self if same else self._op("Cast", self, to=element_type(dtype))

    def reshape(self, *sizes: int | Self) -> Self:
        """Unlike in ONNX's Reshape, 0 means 0. Avoid -1 where the tensor can be empty."""
        return self._op("Reshape", self, self._vector(*sizes), allowzero=1)

    def transpose(self, *perm: int) -> Self:
        order = [axis + self.rank if axis < 0 else axis for axis in perm]
        return self if order == list(range(len(order))) else self._op("Transpose", self, perm=order)

    def swapaxes(self, first: int, second: int) -> Self:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(*order)

    def unsqueeze(self, *axes: int) -> Self:
        return self._op("Unsqueeze", self, list(axes)) if axes else self

    def squeeze(self, *axes: int) -> Self:
        return self._op("Squeeze", self, list(axes)) if axes else self

    def sum(self, axes: Axes = None, keepdims: bool = False) -> Self:
        return self._reduce("ReduceSum", axes, keepdims)

    def mean(self, axes: Axes = None, keepdims: bool = False) -> Self:
        return self._reduce("ReduceMean", axes, keepdims)

    def max(self, axes: Axes = None, keepdims: bool = False) -> Self:
        return self._reduce("ReduceMax", axes, keepdims)

    def min(self, axes: Axes = None, keepdims: bool = False) -> Self:
        return self._reduce("ReduceMin", axes, keepdims)

    def _reduce(self, op_type: str, axes: Axes, keepdims: bool) -> Self:
        if axes is None:
            return self._op(op_type, self, keepdims=int(keepdims))
        listed = [axes] if isinstance(axes, int) else list(axes)
        if self.facts.shape is not None:
            # onnxruntime does not reduce a negative axis of an empty tensor.
            listed = [axis + self.rank if -self.rank <= axis < 0 else axis for axis in listed]
        return self._op(op_type, self, listed, keepdims=int(keepdims)) if listed else self

    def __getitem__(self, index: Any) -> Self:
        """Slices, `None`, `...`, integers and at most one tensor of indices, as in NumPy."""
        items = self._index_of_each_axis(list(index) if isinstance(index, tuple) else [index])
        x = self.unsqueeze(*(axis for axis, item in enumerate(items) if item is None))
        cuts = {i: cut for i, cut in enumerate(items) if isinstance(cut, slice)}
        if cuts := {axis: cut for axis, cut in cuts.items() if cut != slice(None)}:
            starts, ends, steps = zip(*map(_bounds, cuts.values()), strict=True)
            vector = self._vector
            x = self._op("Slice", x, vector(*starts), vector(*ends), list(cuts), vector(*steps))
        for axis, item in reversed(list(enumerate(items))):
            if item is not None and not isinstance(item, slice):
                x = self._op("Gather", x, item, axis=axis)
        return x

    def _index_of_each_axis(self, given: list[Any]) -> list[Any]:
        items: list[Any] = [
            self._literal(item) if isinstance(item, list | np.ndarray) else item for item in given
        ]
        used = sum(item is not None and item is not Ellipsis for item in items)
        if used > self.rank:
            raise GraphError(f"{used} indices for {self}")
        picks = [at for at, x in enumerate(items) if isinstance(x, NumpySyntax | int | np.integer)]
        arrays = sum(isinstance(item, NumpySyntax) and item.rank > 0 for item in items)
        if arrays > 1 or (arrays and picks[-1] - picks[0] >= len(picks)):
            raise GraphError(
                "only one index may be a tensor, and integers must stand next to it",
                remedy="Index in two steps, or use op.GatherND",
            )
        if Ellipsis in items:
            at = items.index(Ellipsis)
            items[at : at + 1] = [slice(None)] * (self.rank - used)
        return items

    def _divide(self, a: Self | Numbers, b: Self | Numbers) -> Self:
        if not _any_float(a, b):
            raise GraphError("`/` needs floating-point tensors", remedy="Use `//` or .astype()")
        return self._op("Div", a, b)

    def _floor_divide(self, a: Self | Numbers, b: Self | Numbers) -> Self:
        if _any_float(a, b):
            return self._op("Floor", self._op("Div", a, b))
        return self._op("Div", self._op("Sub", a, self._op("Mod", a, b)), b)

    def _modulo(self, a: Self | Numbers, b: Self | Numbers) -> Self:
        if _any_float(a, b):
            return self._op("Sub", a, self._floor_divide(a, b) * b)
        return self._op("Mod", a, b)

    def _power(self, base: Self | Numbers, exponent: Self | Numbers) -> Self:
        return self._op("Pow", *(self._literal(x, self.dtype) for x in (base, exponent)))

    # fmt: off
    def __add__(self, other: Self | Numbers) -> Self: return self._op("Add", self, other)
    def __radd__(self, other: Self | Numbers) -> Self: return self._op("Add", other, self)
    def __sub__(self, other: Self | Numbers) -> Self: return self._op("Sub", self, other)
    def __rsub__(self, other: Self | Numbers) -> Self: return self._op("Sub", other, self)
    def __mul__(self, other: Self | Numbers) -> Self: return self._op("Mul", self, other)
    def __rmul__(self, other: Self | Numbers) -> Self: return self._op("Mul", other, self)
    def __truediv__(self, other: Self | Numbers) -> Self: return self._divide(self, other)
    def __rtruediv__(self, other: Self | Numbers) -> Self: return self._divide(other, self)
    def __floordiv__(self, other: Self | Numbers) -> Self: return self._floor_divide(self, other)
    def __rfloordiv__(self, other: Self | Numbers) -> Self: return self._floor_divide(other, self)
    def __mod__(self, other: Self | Numbers) -> Self: return self._modulo(self, other)
    def __rmod__(self, other: Self | Numbers) -> Self: return self._modulo(other, self)
    def __matmul__(self, other: Self | Numbers) -> Self: return self._op("MatMul", self, other)
    def __rmatmul__(self, other: Self | Numbers) -> Self: return self._op("MatMul", other, self)
    def __pow__(self, other: Self | Numbers) -> Self: return self._power(self, other)
    def __rpow__(self, other: Self | Numbers) -> Self: return self._power(other, self)
    def __lt__(self, other: Self | Numbers) -> Self: return self._op("Less", self, other)
    def __le__(self, other: Self | Numbers) -> Self: return self._op("LessOrEqual", self, other)
    def __gt__(self, other: Self | Numbers) -> Self: return self._op("Greater", self, other)
    def __ge__(self, other: Self | Numbers) -> Self: return self._op("GreaterOrEqual", self, other)
    def __and__(self, other: Self | Numbers) -> Self: return self._op("And", self, other)
    def __or__(self, other: Self | Numbers) -> Self: return self._op("Or", self, other)
    def __invert__(self) -> Self: return self._op("Not", self)
    def __neg__(self) -> Self: return self._op("Neg", self)
    def __abs__(self) -> Self: return self._op("Abs", self)
    # fmt: on

    def __bool__(self) -> NoReturn:
        raise GraphError(f"{self} has no value yet", remedy="Use op.Where or graph.cond")

    def __iter__(self) -> NoReturn:
        raise GraphError(
            f"{self} cannot be unpacked or iterated over",
            remedy="Use op.Name.all(...) for several outputs, or graph.scan for a loop",
        )


def _bounds(cut: slice) -> tuple[Any, Any, Any]:
    step = 1 if cut.step is None else cut.step
    if isinstance(step, NumpySyntax) and (cut.start is None or cut.stop is None):
        raise GraphError("a slice whose step is a tensor needs both of its bounds")
    first, last = (-1, -END) if isinstance(step, int) and step < 0 else (0, END)
    return first if cut.start is None else cut.start, last if cut.stop is None else cut.stop, step


def _any_float(*operands: object) -> bool:
    return any(isinstance(operand, NumpySyntax) and operand.is_float for operand in operands)
