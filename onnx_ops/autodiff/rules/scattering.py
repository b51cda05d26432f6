"""Operators that write elements by index."""

from collections.abc import Callable

import numpy as np

from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.autodiff.rules._pointwise import indicator, product_of_others
from onnx_ops.autodiff.rules._routing import add_at, flat, pad_axes, positions_like, same_operator
from onnx_ops.graph import Node, Tensor, arange, full, op, reshape_like, zeros_like


@vjp("ScatterElements", "ScatterND")
def scatter(node: Node, g: Tensor) -> Gradients:
    data, indices, updates = node.operands
    layout = {"axis": node.attr("axis")} if node.op_type == "ScatterElements" else {}

    def take(source: Tensor) -> Tensor:
        gather = op.GatherElements if layout else op.GatherND
        return reshape_like(gather(source, indices, **layout), updates)

    def put(base: Tensor, values: Tensor) -> Tensor:
        return same_operator(node, base, indices, values)

    match node.attr("reduction"):
        case "none":
            return put(g, zeros_like(updates)), None, _if_kept(take(g), data, take, put)
        case "add":
            return g, None, take(g)
        case "mul":
            return _scatter_product(node, g, take)
    kept = indicator(op.Equal(data, node.output), g)
    written = indicator(op.Equal(updates, take(node.output)), g)
    share = g / (kept + add_at(data, take(positions_like(data)), written))
    return share * kept, None, take(share) * written


def _if_kept(
    g: Tensor, data: Tensor, take: Callable[[Tensor], Tensor], put: Callable[..., Tensor]
) -> Tensor:
    """`g` for each update, but 0 for those that a later one with the same index overwrote."""
    labels = positions_like(g)
    survivors = take(put(full(op.Shape(data), 0, np.int64), labels))
    return g * indicator(op.Equal(survivors, labels), g)


def _scatter_product(node: Node, g: Tensor, take: Callable[[Tensor], Tensor]) -> Gradients:
    data, _, updates = node.operands
    targets = take(positions_like(data))

    def product(values: Tensor) -> Tensor:
        ones = full([op.Size(data)], 1, data.dtype)
        products = op.ScatterElements(ones, flat(targets), flat(values), reduction="mul")
        return reshape_like(products, data)

    others = product_of_others(
        updates, lambda v: take(product(v)), lambda v: take(add_at(data, targets, v))
    )
    return g * product(updates), None, take(g * data) * others


@vjp("TensorScatter")
def tensor_scatter(node: Node, g: Tensor) -> Gradients:
    cache, update = node.operands[:2]
    axis, starts = node.attr("axis") % cache.rank, node.optional(2)
    rows = arange(update.size(axis)).unsqueeze(*range(1, cache.rank - axis))
    if starts is not None:
        rows = (rows + starts.unsqueeze(*range(1, cache.rank))) % cache.size(axis)
    written = op.GatherElements(g, op.Expand(rows, op.Shape(update)), axis=axis)
    return same_operator(node, g, zeros_like(update), starts), written


@vjp("MaxUnpool")
def max_unpool(node: Node, g: Tensor) -> Tensor:
    indices, cells = flat(node.operands[1]), flat(g)

    def take(source: Tensor) -> Tensor:
        return op.GatherElements(source, indices)

    def put(base: Tensor, values: Tensor) -> Tensor:
        return op.ScatterElements(base, indices, values)

    return reshape_like(_if_kept(take(cells), cells, take, put), node.input)


@vjp("Col2Im")
def columns_to_image(node: Node, g: Tensor) -> Tensor:
    columns, _, block = node.operands
    rank = g.rank - 2
    pads = node.attr("pads") or [0] * 2 * rank
    strides, dilations = (node.attr(name) or [1] * rank for name in ("strides", "dilations"))
    g = pad_axes(g, {2 + axis: (pads[axis], pads[rank + axis]) for axis in range(rank)})
    for axis in reversed(range(rank)):
        reach = (block[axis] - 1) * dilations[axis]
        corners = op.Range(0, g.size(2 + axis) - reach, strides[axis])
        taps = arange(block[axis]) * dilations[axis]
        g = op.Gather(g, taps.unsqueeze(1) + corners, axis=2 + axis)
    return reshape_like(g.transpose(0, 1, *range(2, g.rank, 2), *range(3, g.rank, 2)), columns)
