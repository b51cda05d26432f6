"""Operators that pick elements by index, by mask or by rank."""

import numpy as np

from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.autodiff.rules._routing import (
    add_at,
    flat,
    pad_axes,
    route_back,
    same_operator,
    ungather,
)
from onnx_ops.graph import Node, Tensor, arange, op, zeros_like
from onnx_ops.graph.nodes import all_outputs


@vjp("Gather")
def gather(node: Node, g: Tensor) -> Tensor:
    x, indices = node.operands
    axis = node.attr("axis") % x.rank
    if indices.rank > 0 or indices.constant is None:
        return ungather(g, x, indices, axis)
    size, index = x.size(axis), int(indices.constant)
    before = index if index >= 0 else size + index
    return pad_axes(g.unsqueeze(axis), {axis: (before, size - 1 - before)})


@vjp("GatherElements")
def gather_elements(node: Node, g: Tensor) -> Tensor:
    x, indices = node.operands
    return op.ScatterElements(zeros_like(x), indices, g, axis=node.attr("axis"), reduction="add")


@vjp("GatherND", "Compress")
def pick(node: Node, g: Tensor) -> Tensor:
    x, selector = node.operands
    return route_back(lambda at: same_operator(node, at, selector), x, g)


@vjp("TopK")
def top_k(node: Node, g: Tensor) -> Tensor:
    return op.ScatterElements(zeros_like(node.input), node.outputs[1], g, axis=node.attr("axis"))


@vjp("Unique")
def unique(node: Node, g: Tensor) -> Tensor:
    first_seen = all_outputs(node, 2)[1]
    if (axis := node.attr("axis")) is None:
        return add_at(node.input, first_seen, g)
    return ungather(g, node.input, first_seen, axis)


@vjp("OneHot")
def one_hot(node: Node, g: Tensor) -> Gradients:
    indices, depth, _ = node.operands
    off_and_on = np.array([0, 1], np.float32)
    hot = same_operator(node, indices, depth, off_and_on).astype(g.dtype)
    return None, None, op.Concat(flat((g * (1 - hot)).sum()), flat((g * hot).sum()), axis=0)


@vjp("Range")
def range_(node: Node, g: Tensor) -> Gradients:
    return g.sum(), None, (g * arange(g.size(0)).astype(g.dtype)).sum()
