"""Operators that reshape, reorder, repeat, join or convert a tensor."""

import numpy as np

from onnx_ops.autodiff.cotangents import or_zeros
from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.errors import GradientError
from onnx_ops.graph import Node, Tensor, op, reshape_like, vector
from onnx_ops.graph.activity import is_level
from onnx_ops.graph.helpers import reversed_sequences
from onnx_ops.graph.schemas import VIEWS


@vjp(*VIEWS - {"Identity"})
def reshape(node: Node, g: Tensor) -> Tensor:
    return reshape_like(g, node.input)


@vjp("Transpose")
def transpose(node: Node, g: Tensor) -> Tensor:
    if (order := node.attr("perm")) is None:
        return op.Transpose(g)
    return g.transpose(*np.argsort(order).tolist())


@vjp("Expand", broadcasts=True)
def expand(node: Node, g: Tensor) -> Tensor:
    return g


@vjp("Tile")
def tile(node: Node, g: Tensor) -> Tensor:
    x, repeats = node.operands
    pairs = [size for axis in range(x.rank) for size in (repeats[axis], x.size(axis))]
    return g.reshape(*pairs).sum(range(0, 2 * x.rank, 2))


@vjp("Concat")
def concat(node: Node, g: Tensor) -> Gradients:
    axis, parts = node.attr("axis"), node.operands
    lengths = vector(*(part.size(axis) for part in parts))
    return op.Split.all(g, lengths, axis=axis, outputs=len(parts))


@vjp("Split", all_outputs=True)
def split(node: Node, cotangents: list[Tensor | None]) -> Tensor:
    return op.Concat(*map(or_zeros, cotangents, node.outputs), axis=node.attr("axis"))


@vjp("Cast", "CastLike")
def cast(node: Node, g: Tensor) -> Gradients:
    if node.output.is_float and is_level(node.output):
        raise GradientError(
            "floats of 8 bits or fewer are too coarse to carry a gradient",
            remedy="Use the float32 model that this one was made from",
        )
    return g.astype(np.float32 if is_level(node.input) else node.input.dtype), None


@vjp("DepthToSpace")
def depth_to_space(node: Node, g: Tensor) -> Tensor:
    block = node.attr("blocksize")
    batch, _, height, width = node.input.sizes()
    blocks = g.reshape(batch, g.size(1), height, block, width, block)
    order = (0, 3, 5, 1, 2, 4) if node.attr("mode") == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape_like(blocks.transpose(*order), node.input)


@vjp("SpaceToDepth")
def space_to_depth(node: Node, g: Tensor) -> Tensor:
    return op.DepthToSpace(g, blocksize=node.attr("blocksize"), mode=node.attr("mode", "DCR"))


@vjp("ReverseSequence")
def reverse_sequence(node: Node, g: Tensor) -> Tensor:
    return reversed_sequences(g, node.operands[1], node.attr("time_axis"), node.attr("batch_axis"))


@vjp("Trilu")
def trilu(node: Node, g: Tensor) -> Tensor:
    return op.Trilu(g, node.optional(1), **node.attrs)
