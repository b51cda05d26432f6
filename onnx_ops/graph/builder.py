"""Tensors, and `op`, which makes a standard node and checks it on the spot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from onnx_ops.errors import GraphError
from onnx_ops.graph.nodes import MAIN, Node, Scope, current_scope
from onnx_ops.graph.schemas import first_opset, input_type_names
from onnx_ops.graph.shapes.inference import infer
from onnx_ops.graph.shapes.symbols import Shape, Symbol
from onnx_ops.graph.shapes.tensor_info import (
    Array,
    DType,
    TensorInfo,
    element_type,
    facts_of_data,
    is_float,
)

END = 2**63 - 1


class Tensor:
    """A value in a graph: an input, a weight, a literal or a node's output.

    `==` compares identity; `op.Equal` compares elements.
    """

    __array_ufunc__ = None  # so that `array + tensor` reaches __radd__

    def __init__(
        self,
        facts: TensorInfo,
        *,
        node: Node | None = None,
        name: str | None = None,
        data: ir.TensorProtocol | None = None,
        scope: Scope = MAIN,
    ) -> None:
        self.facts, self.node, self.name, self.data = facts, node, name, data
        self.scope = scope if node is None else node.scope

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

    @property
    def constant(self) -> Array | None:
        """The value, if it is small and the same in every run."""
        return self.facts.constant

    def size(self, axis: int) -> Size:
        """The length of an axis: an `int` if it is static, else a 0-D tensor."""
        if self.facts.shape is not None:
            if not -self.rank <= axis < self.rank:
                raise GraphError(f"{self} has no axis {axis}")
            if isinstance(dim := self.shape[axis], int):
                return dim
        return op.Gather(op.Shape(self), axis)

    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def named(self, name: str) -> Tensor:
        """The same value under a name, by which `wrt` and `of` can find it."""
        result = op.Identity(self)
        result.name = name
        return result

    def astype(self, dtype: DTypeLike) -> Tensor:
        same = self.facts.dtype is not None and self.dtype == np.dtype(dtype)
        return self if same else op.Cast(self, to=element_type(dtype))

    def reshape(self, *sizes: Size) -> Tensor:
        """Unlike in ONNX's Reshape, 0 means 0. Avoid -1 where the tensor can be empty."""
        return op.Reshape(self, vector(*sizes), allowzero=1)

    def transpose(self, *perm: int) -> Tensor:
        order = [axis + self.rank if axis < 0 else axis for axis in perm]
        return self if order == list(range(len(order))) else op.Transpose(self, perm=order)

    def swapaxes(self, first: int, second: int) -> Tensor:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(*order)

    def unsqueeze(self, *axes: int) -> Tensor:
        return op.Unsqueeze(self, list(axes)) if axes else self

    def squeeze(self, *axes: int) -> Tensor:
        return op.Squeeze(self, list(axes)) if axes else self

    def sum(self, axes: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceSum", axes, keepdims)

    def mean(self, axes: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceMean", axes, keepdims)

    def max(self, axes: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceMax", axes, keepdims)

    def min(self, axes: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceMin", axes, keepdims)

    def _reduce(self, op_type: str, axes: Axes, keepdims: bool) -> Tensor:
        if axes is None:
            return StandardOperator(op_type)(self, keepdims=int(keepdims))
        listed = [axes] if isinstance(axes, int) else list(axes)
        if self.facts.shape is not None:
            # onnxruntime does not reduce a negative axis of an empty tensor.
            listed = [axis + self.rank if -self.rank <= axis < 0 else axis for axis in listed]
        return StandardOperator(op_type)(self, listed, keepdims=int(keepdims)) if listed else self

    def __getitem__(self, index: Any) -> Tensor:
        """Slices, `None`, `...`, integers and at most one tensor of indices, as in NumPy."""
        return _indexed(self, list(index) if isinstance(index, tuple) else [index])

    # fmt: off
    def __add__(self, other: Operand) -> Tensor: return op.Add(self, other)
    def __radd__(self, other: Operand) -> Tensor: return op.Add(other, self)
    def __sub__(self, other: Operand) -> Tensor: return op.Sub(self, other)
    def __rsub__(self, other: Operand) -> Tensor: return op.Sub(other, self)
    def __mul__(self, other: Operand) -> Tensor: return op.Mul(self, other)
    def __rmul__(self, other: Operand) -> Tensor: return op.Mul(other, self)
    def __truediv__(self, other: Operand) -> Tensor: return _divide(self, other)
    def __rtruediv__(self, other: Operand) -> Tensor: return _divide(other, self)
    def __floordiv__(self, other: Operand) -> Tensor: return _floor_divide(self, other)
    def __rfloordiv__(self, other: Operand) -> Tensor: return _floor_divide(other, self)
    def __mod__(self, other: Operand) -> Tensor: return _modulo(self, other)
    def __rmod__(self, other: Operand) -> Tensor: return _modulo(other, self)
    def __matmul__(self, other: Operand) -> Tensor: return op.MatMul(self, other)
    def __rmatmul__(self, other: Operand) -> Tensor: return op.MatMul(other, self)
    def __pow__(self, other: Operand) -> Tensor: return op.Pow(self, as_tensor(other, self.dtype))
    def __rpow__(self, other: Operand) -> Tensor: return op.Pow(as_tensor(other, self.dtype), self)
    def __lt__(self, other: Operand) -> Tensor: return op.Less(self, other)
    def __le__(self, other: Operand) -> Tensor: return op.LessOrEqual(self, other)
    def __gt__(self, other: Operand) -> Tensor: return op.Greater(self, other)
    def __ge__(self, other: Operand) -> Tensor: return op.GreaterOrEqual(self, other)
    def __and__(self, other: Operand) -> Tensor: return op.And(self, other)
    def __or__(self, other: Operand) -> Tensor: return op.Or(self, other)
    def __invert__(self) -> Tensor: return op.Not(self)
    def __neg__(self) -> Tensor: return op.Neg(self)
    def __abs__(self) -> Tensor: return op.Abs(self)
    # fmt: on

    def __bool__(self) -> NoReturn:
        raise GraphError(f"{self} has no value yet", remedy="Use op.Where or graph.cond")

    def __iter__(self) -> NoReturn:
        raise GraphError(
            f"{self} cannot be unpacked or iterated over",
            remedy="Use op.Name.all(...) for several outputs, or graph.scan for a loop",
        )

    def __repr__(self) -> str:
        shape = "" if self.facts.shape is None else list(self.facts.shape)
        name = f" {self.name!r}" if self.name else ""
        return f"tensor{name} {'' if self.facts.dtype is None else self.dtype}{shape}".rstrip()


Size = int | Tensor
Operand = Tensor | float | Array | Sequence[Any]
Axes = int | Sequence[int] | None


def _indexed(x: Tensor, given: list[Any]) -> Tensor:
    items = [as_tensor(item) if isinstance(item, list | np.ndarray) else item for item in given]
    used = sum(item is not None and item is not Ellipsis for item in items)
    if used > x.rank:
        raise GraphError(f"{used} indices for {x}")
    picks = [at for at, item in enumerate(items) if isinstance(item, Tensor | int | np.integer)]
    arrays = sum(isinstance(item, Tensor) and item.rank > 0 for item in items)
    if arrays > 1 or (arrays and picks[-1] - picks[0] >= len(picks)):
        raise GraphError(
            "only one index may be a tensor, and integers must stand next to it",
            remedy="Index in two steps, or use op.GatherND",
        )
    if Ellipsis in items:
        at = items.index(Ellipsis)
        items[at : at + 1] = [slice(None)] * (x.rank - used)
    x = x.unsqueeze(*(axis for axis, item in enumerate(items) if item is None))
    cuts = {axis: s for axis, s in enumerate(items) if isinstance(s, slice) and s != slice(None)}
    if cuts:
        starts, ends, steps = zip(*map(_bounds, cuts.values()), strict=True)
        x = op.Slice(x, vector(*starts), vector(*ends), list(cuts), vector(*steps))
    for axis, item in reversed(list(enumerate(items))):
        if item is not None and not isinstance(item, slice):
            x = op.Gather(x, item, axis=axis)
    return x


def _bounds(cut: slice) -> tuple[Size, Size, Size]:
    step = 1 if cut.step is None else cut.step
    if isinstance(step, Tensor) and (cut.start is None or cut.stop is None):
        raise GraphError("a slice whose step is a tensor needs both of its bounds")
    first, last = (-1, -END) if isinstance(step, int) and step < 0 else (0, END)
    return first if cut.start is None else cut.start, last if cut.stop is None else cut.stop, step


def _are_floats(*operands: Operand) -> bool:
    return any(isinstance(operand, Tensor) and operand.is_float for operand in operands)


def _divide(a: Operand, b: Operand) -> Tensor:
    if not _are_floats(a, b):
        raise GraphError("`/` needs floating-point tensors", remedy="Use `//` or .astype()")
    return op.Div(a, b)


def _floor_divide(a: Operand, b: Operand) -> Tensor:
    return op.Floor(op.Div(a, b)) if _are_floats(a, b) else op.Div(op.Sub(a, op.Mod(a, b)), b)


def _modulo(a: Operand, b: Operand) -> Tensor:
    return op.Sub(a, _floor_divide(a, b) * b) if _are_floats(a, b) else op.Mod(a, b)


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """A literal. Python floats become float32 and integers int64, unless `dtype` is given."""
    array = np.asarray(value)
    if array.dtype.kind not in "fiubV":
        raise GraphError(f"{value!r} is neither a tensor nor numbers")
    if dtype is None and array.dtype.kind == "f" and not isinstance(value, np.ndarray | np.generic):
        dtype = np.float32 if array.size else np.int64
    if dtype is not None:
        if np.dtype(dtype).kind in "iub" and array.dtype.kind == "f" and np.any(array % 1):
            raise GraphError(f"{value!r} does not fit {np.dtype(dtype)}", remedy="Use .astype()")
        array = array.astype(dtype)
    data = ir.Tensor(np.array(array, order="C"))
    return Tensor(facts_of_data(data), data=data)


def weight(name: str, value: ArrayLike) -> Tensor:
    """A named, trainable initializer."""
    result = constant(value)
    result.name = name
    result.facts = replace(result.facts, known=None)  # training changes it
    return result


def input(name: str, dtype: DTypeLike, shape: Sequence[int | str | None]) -> Tensor:
    """A graph input. A string or `None` in `shape` is a dynamic axis."""
    if isinstance(shape, str) or any(isinstance(dim, int) and dim < 0 for dim in shape):
        raise GraphError(f"{shape!r} is not a shape", remedy='Write it like ["batch", 3]')
    dims = (Symbol(dim) if dim is None or isinstance(dim, str) else int(dim) for dim in shape)
    return Tensor(TensorInfo(np.dtype(dtype), tuple(dims)), name=name)


def as_tensor(value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """`value` itself if it is a tensor, else a literal of type `dtype`."""
    return value if isinstance(value, Tensor) else constant(value, dtype)


def vector(*sizes: Size) -> Tensor:
    """A 1-D int64 tensor, joined from integers, 0-D tensors and 1-D tensors."""
    if not any(isinstance(size, Tensor) for size in sizes):
        return constant(list(sizes), np.int64)  # type: ignore[arg-type]
    parts = [
        (size.unsqueeze(0) if size.rank == 0 else size).astype(np.int64)
        if isinstance(size, Tensor)
        else constant([size], np.int64)
        for size in sizes
    ]
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=0)


def attach(node: Node, facts: Sequence[TensorInfo]) -> list[Tensor]:
    """Give `node` outputs with these facts, unchecked. For nodes that have no schema."""
    for source in node.sources:
        if source.data is None and not current_scope.get().sees(source.scope):
            raise GraphError(
                f"{source} belongs to another loop, branch or function",
                node=str(node),
                remedy="Pass it in as an argument, or return it from there",
            )
    node.outputs = [Tensor(item, node=node) for item in facts]
    return node.outputs


def output_facts(node: Node, count: int) -> list[TensorInfo]:
    """Check a standard node, and infer `count` outputs."""
    if (schema := node.schema) is None:
        first_opset(node.op_type)
        raise GraphError(f"opset {node.opset} does not have this operator", node=str(node))
    inputs = [None if tensor is None else tensor.facts for tensor in node.inputs]
    try:
        return infer(schema, node.opset, node.attrs, inputs, count)
    except GraphError as error:
        operands = ", ".join(map(repr, node.operands))
        raise GraphError(error.cause, node=f"{node} of {operands}", remedy=error.remedy) from None


def all_outputs(node: Node, count: int) -> list[Tensor]:
    """The first `count` outputs of a standard node, adding optional ones that it lacks."""
    if len(node.outputs) < count:
        added = output_facts(node, count)[len(node.outputs) :]
        node.outputs += [Tensor(facts, node=node, name="") for facts in added]
    return node.outputs[:count]


def standard_node(
    op_type: str, operands: Sequence[Operand | None], attrs: Mapping[str, Any], opset: int
) -> Node:
    """A node without outputs. Literals take the type of the tensors that they must match."""
    node = Node(op_type, [], {k: v for k, v in attrs.items() if v is not None}, opset=opset)
    names = input_type_names(node.schema) if node.schema is not None else []
    typed = [(x, names[min(i, len(names) - 1)] if names else "") for i, x in enumerate(operands)]
    bound = {name: x.facts.dtype for x, name in typed if isinstance(x, Tensor)}
    node.inputs = [None if x is None else as_tensor(x, bound.get(name)) for x, name in typed]
    while node.inputs and node.inputs[-1] is None:
        node.inputs.pop()
    return node


@dataclass(frozen=True)
class StandardOperator:
    """A standard operator: inputs by position, attributes by keyword."""

    op_type: str

    def __call__(self, *operands: Operand | None, **attrs: Any) -> Tensor:
        """The first output."""
        return self.all(*operands, **attrs)[0]

    def all(self, *operands: Operand | None, outputs: int = 0, **attrs: Any) -> list[Tensor]:
        """Every required output, or the first `outputs` of them."""
        node = standard_node(self.op_type, operands, attrs, first_opset(self.op_type))
        if self.op_type == "Split" and not outputs:
            outputs = attrs.get("num_outputs") or node.operands[-1].size(0)  # type: ignore[assignment]
        required = node.schema.min_output if node.schema is not None else 1
        return list(attach(node, output_facts(node, max(outputs, required, 1))))


class _Operators:
    """`op.Relu(x)`, `op.Conv(x, w, pads=[1, 1, 1, 1])`, `op.TopK.all(x, [3])`."""

    def __getattr__(self, op_type: str) -> StandardOperator:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return StandardOperator(op_type)


op = _Operators()
