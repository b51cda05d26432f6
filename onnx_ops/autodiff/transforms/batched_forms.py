"""Operators on stacks of lanes. A form returns `None` for a case that it leaves to a Loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from string import ascii_letters
from typing import Any

import numpy as np

from onnx_ops.autodiff.transforms.axis_links import ELEMENTWISE, ON_IMAGES, REDUCTIONS, reduced_axes
from onnx_ops.autodiff.transforms.sizes import dim_of
from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.helpers import arange, assume_shape, count_of
from onnx_ops.graph.nodes import Node, Operand, Size, Tensor, standard_outputs
from onnx_ops.graph.shapes.einsum import spelt_out
from onnx_ops.graph.shapes.symbols import Dim


@dataclass(frozen=True)
class Lanes:
    """The first axis of a stack."""

    count: Size

    @cached_property
    def dim(self) -> Dim:
        return dim_of(self.count)

    def shaped(self, stack: Tensor, lane: Tensor) -> Tensor:
        """`stack`, known to hold values with the shape of `lane`."""
        if lane.facts.shape is None or stack.facts.shape == (self.dim, *lane.shape):
            return stack
        return assume_shape(stack, (self.dim, *lane.shape))

    def repeated(self, x: Tensor) -> Tensor:
        return self.shaped(op.Expand(x.unsqueeze(0), vector(self.count, *[1] * x.rank)), x)


@dataclass(frozen=True)
class Operands:
    """A node's inputs. Where `stacked` says so, one has a first axis of lanes."""

    lanes: Lanes
    values: Sequence[Tensor | None]
    stacked: Sequence[bool]

    def __getitem__(self, index: int) -> Tensor:
        value = self.values[index]
        assert value is not None
        return value

    def optional(self, index: int) -> Tensor | None:
        return self.values[index] if index < len(self.values) else None

    def stack(self, index: int) -> Tensor:
        return self[index] if self.stacked[index] else self.lanes.repeated(self[index])

    def of_rank(self, index: int, rank: int) -> Tensor:
        """An input that broadcasts against stacks whose lanes have this rank."""
        x = self[index]
        return x.unsqueeze(*range(1, rank + 2 - x.rank)) if self.stacked[index] else x


Form = Callable[[Node, Operands], list[Tensor] | None]
FORMS: dict[tuple[str, str], Form] = {}


def _form(*op_types: str, only_first: bool = False) -> Callable[[Form], Form]:
    """With `only_first`, the form is for nodes whose other inputs are the same in all lanes."""

    def register(form: Form) -> Form:
        def checked(node: Node, x: Operands) -> list[Tensor] | None:
            return None if only_first and any(x.stacked[1:]) else form(node, x)

        FORMS.update({("", op_type): checked for op_type in op_types})
        return form

    return register


def _again(node: Node, *operands: Operand | None, **attrs: Any) -> list[Tensor]:
    count = len(node.outputs)
    return standard_outputs(node.op_type, operands, node.attrs | attrs, count, node.opset)


def _shifted(axis: int) -> int:
    return axis + (axis >= 0)


def _shifted_axes(axes: Tensor) -> Tensor:
    return axes + (axes >= 0).astype(axes.dtype)


@_form(*ELEMENTWISE)
def _elementwise(node: Node, x: Operands) -> list[Tensor] | None:
    if node.op_type in ("Clip", "PRelu") and any(x.stacked[1:]):
        return None
    rank = node.output.rank
    return _again(node, *(v if v is None else x.of_rank(i, rank) for i, v in enumerate(x.values)))


@_form("Trilu", only_first=True)
def _on_last_axes(node: Node, x: Operands) -> list[Tensor]:
    return _again(node, *x.values)


@_form("Reshape", only_first=True)
def _reshape(node: Node, x: Operands) -> list[Tensor]:
    if node.output.shape == node.input.shape and x[1].constant is not None:
        return [x[0]]
    # Where zeros copy sizes, so does the first: there may be no lanes.
    return _again(node, x[0], vector(x.lanes.count if node.attr("allowzero") else 0, x[1]))


@_form("Flatten")
def _flatten(node: Node, x: Operands) -> list[Tensor]:
    (count, *sizes), axis = x[0].sizes(), node.attr("axis")
    return [x[0].reshape(count, count_of(sizes[:axis]), count_of(sizes[axis:]))]


@_form("Squeeze", "Unsqueeze", "CumSum", "CumProd", only_first=True)
def _with_axes(node: Node, x: Operands) -> list[Tensor] | None:
    if (axes := x.optional(1)) is None or axes.facts.shape == (0,):
        return None
    return _again(node, x[0], _shifted_axes(axes))


@_form("Transpose")
def _transpose(node: Node, x: Operands) -> list[Tensor]:
    order = node.attr("perm") or range(node.input.rank)[::-1]
    return [x[0].transpose(0, *(axis + 1 for axis in order))]


@_form("Expand", only_first=True)
def _expand(node: Node, x: Operands) -> list[Tensor]:
    return [op.Expand(x.of_rank(0, node.output.rank), x[1])]


@_form("Tile", only_first=True)
def _tile(node: Node, x: Operands) -> list[Tensor]:
    return [op.Tile(x[0], vector(1, x[1]))]


@_form(*REDUCTIONS, only_first=True)
def _reduction(node: Node, x: Operands) -> list[Tensor] | None:
    if (axes := reduced_axes(node)) is None:
        return (
            _again(node, x[0], _shifted_axes(x[1])) if node.attr("noop_with_empty_axes") else None
        )
    if node.op_type in ("ReduceSum", "ReduceMean") and all(node.input.shape[a] == 1 for a in axes):
        return [x[0] if node.attr("keepdims") else x[0].squeeze(*(axis + 1 for axis in axes))]
    return _again(node, x[0], [axis + 1 for axis in axes]) if axes else None


@_form("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "Softmax", "Split", "TopK", only_first=True)
@_form("LayerNormalization", "LpNormalization", only_first=True)
def _along_axis(node: Node, x: Operands) -> list[Tensor]:
    return _again(node, *x.values, axis=_shifted(node.attr("axis")))


@_form("Concat", "GatherElements", "ScatterElements")
def _all_along_axis(node: Node, x: Operands) -> list[Tensor]:
    return _again(node, *map(x.stack, range(len(x.values))), axis=_shifted(node.attr("axis")))


@_form("Slice", only_first=True)
def _slice(node: Node, x: Operands) -> list[Tensor]:
    if (axes := x.optional(3)) is None:
        count = x[1].size(0)
        axes = vector(*range(count)) if isinstance(count, int) else arange(count)
    return _again(node, *x.values[:3], _shifted_axes(axes).astype(x[1].dtype), x.optional(4))


@_form("Pad", only_first=True)
def _pad(node: Node, x: Operands) -> list[Tensor] | None:
    if (axes := x.optional(3)) is not None:
        return _again(node, *x.values[:3], _shifted_axes(axes))
    rank = node.input.rank
    return _again(node, x[0], vector(0, x[1][:rank], 0, x[1][rank:]), x.optional(2))


@_form("Gather")
def _gather(node: Node, x: Operands) -> list[Tensor] | None:
    axis = node.attr("axis") % node.input.rank
    if not x.stacked[1]:
        return [op.Gather(x[0], x[1], axis=axis + 1)]
    if x.stacked[0]:
        if axis:
            return None
        return [op.GatherND(x[0], x[1].astype(np.int64).unsqueeze(-1), batch_dims=1)]
    return [moved_first(op.Gather(x[0], x[1], axis=axis), axis)]


def moved_first(x: Tensor, axis: int) -> Tensor:
    return x.transpose(axis, *range(axis), *range(axis + 1, x.rank))


@_form("MatMul")
def _matmul(node: Node, x: Operands) -> list[Tensor]:
    left, right = (operand.rank for operand in node.operands)
    a = x[0].unsqueeze(-2) if left == 1 else x[0]
    b = x[1].unsqueeze(-1) if right == 1 else x[1]
    product = _product(Operands(x.lanes, [a, b], x.stacked), max(left, right, 2))
    return [product.squeeze(*[-2] * (left == 1), *[-1] * (right == 1))]


def _product(x: Operands, rank: int) -> Tensor:
    a, b = x.of_rank(0, rank), x.of_rank(1, rank)
    if a.shape[-1] == 1:  # an outer product, as in one sample's gradient of a layer
        return a * b
    return a @ b


@_form("Gemm")
def _gemm(node: Node, x: Operands) -> list[Tensor]:
    flip_a, flip_b, alpha, beta = map(node.attr, ("transA", "transB", "alpha", "beta"))
    a = x[0].swapaxes(-1, -2) if flip_a else x[0]
    if x.stacked[0] and not x.stacked[1]:
        # One product over the rows of all lanes, with a weight that onnxruntime can pack.
        rows = op.Gemm(op.Flatten(a, axis=2), x[1], transB=flip_b, alpha=alpha)
        product = rows.reshape(a.size(0), a.size(1), rows.size(1))
    else:
        b = x[1].swapaxes(-1, -2) if flip_b else x[1]
        product = _product(Operands(x.lanes, [a, b], x.stacked), 2)
        product = product if alpha == 1 else product * alpha
    if x.optional(2) is None:
        return [product]
    return [product + (x.of_rank(2, 2) if beta == 1 else x.of_rank(2, 2) * beta)]


@_form("Einsum")
def _einsum(node: Node, x: Operands) -> list[Tensor]:
    terms, result = spelt_out(node.attr("equation"), [operand.rank for operand in node.operands])
    lane = next(letter for letter in ascii_letters if letter not in "".join(terms))
    terms = [lane * is_stack + term for term, is_stack in zip(terms, x.stacked, strict=True)]
    return _again(node, *x.values, equation=f"{','.join(terms)}->{lane}{result}")


def _as_more_images(node: Node, x: Operands) -> list[Tensor]:
    count, images, *rest = x[0].sizes()
    (y,) = _again(node, x[0].reshape(count * images, *rest), *x.values[1:])
    y = assume_shape(y, (dim_of(count * images), *node.output.shape[1:]))
    return [y.reshape(count, images, *y.sizes()[1:])]


@_form(*ON_IMAGES - {"Conv"}, only_first=True)
def _on_images(node: Node, x: Operands) -> list[Tensor] | None:
    # MaxPool's second output counts positions through all the images.
    return _as_more_images(node, x) if len(node.outputs) == 1 else None


@_form("Conv")
def _conv(node: Node, x: Operands) -> list[Tensor] | None:
    if not any(x.stacked[1:]):
        return _as_more_images(node, x)
    if x.stacked[0] or not x.stacked[1] or node.attr("group") != 1:
        return None
    count, filters, *rest = x[1].sizes()
    bias = None if x.optional(2) is None else x.stack(2).reshape(count * filters)
    (y,) = _again(node, x[0], x[1].reshape(count * filters, *rest), bias)
    return [y.reshape(y.size(0), count, filters, *y.sizes()[2:]).swapaxes(0, 1)]


@_form("Resize", only_first=True)
def _resize(node: Node, x: Operands) -> list[Tensor] | None:
    scales = None if (given := x.optional(2)) is None else given.constant
    if scales is None or scales[:1].tolist() != [1] or "axes" in node.attrs:
        return None
    is_cropped = node.attr("coordinate_transformation_mode") == "tf_crop_and_resize"
    return None if is_cropped else _as_more_images(node, x)
