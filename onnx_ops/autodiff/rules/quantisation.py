"""Quantisers. Rounding is passed straight through, and nothing passes where a value is clipped.

The cotangent of quantised levels is a float32 gradient for each level, as if they were continuous.
"""

from onnx_ops.autodiff.broadcasting import unbroadcast
from onnx_ops.autodiff.packed_products import packed_product
from onnx_ops.autodiff.registry import Cotangents, Gradients, vjp
from onnx_ops.autodiff.rules._pointwise import indicator
from onnx_ops.autodiff.rules._routing import add_along, flat, same_operator
from onnx_ops.autodiff.walk import through_expansion, wanted
from onnx_ops.graph import Node, Tensor, arange, full, op, reshape_like, zeros_like
from onnx_ops.graph.levels import level_range, spread
from onnx_ops.graph.reading.quantised_weights import PACKED_MATRICES
from onnx_ops.graph.schemas import MICROSOFT


def _summed_for_scale(node: Node, terms: Tensor) -> Tensor:
    """The transpose of `spread`."""
    scale, axis = node.operands[1], node.attr("axis")
    if scale.shape in ((), (1,)):
        return reshape_like(terms.sum(), scale)
    if block := node.attr("block_size"):
        return add_along(zeros_like(scale), axis, arange(terms.size(axis)) // block, terms)
    totals = terms.sum([other for other in range(terms.rank) if other != axis % terms.rank])
    return unbroadcast(flat(totals), scale)


@vjp("DequantizeLinear")
def dequantize(node: Node, g: Tensor) -> Gradients:
    levels, scale = node.operands[:2]
    unscaled = same_operator(node, levels, full(op.Shape(scale), 1, scale.dtype), node.optional(2))
    for_scale = _summed_for_scale(node, g * unscaled) if wanted(scale) else None
    return g * spread(node, scale).astype(g.dtype) if wanted(levels) else None, for_scale


@vjp("QuantizeLinear")
def quantize(node: Node, g: Tensor) -> Gradients:
    x, scale = node.input, spread(node, node.operands[1]).astype(node.input.dtype)
    lowest, highest = level_range(node)
    steps = op.Round(x / scale) if not node.output.is_float else x / scale
    passed = g * indicator((steps >= lowest) & (steps <= highest), g) / scale
    wants_scale = wanted(node.operands[1])
    return passed, _summed_for_scale(node, -passed * x / scale) if wants_scale else None


@vjp("DynamicQuantizeLinear", all_outputs=True)
def dynamic_quantize(node: Node, cotangents: Cotangents) -> Gradients:
    """Its range covers every value. The scale counts as a constant."""
    return [None if (g := cotangents[0]) is None else g / node.outputs[1]]


@vjp(*PACKED_MATRICES, domain=MICROSOFT)
def product_with_packed_weight(node: Node, g: Tensor) -> Gradients:
    if any(map(wanted, node.inputs[1:])):
        return through_expansion(node, [g])
    if node.op_type == "MatMulNBits":
        return packed_product(node, g, transposed=False)
    return g @ PACKED_MATRICES[node.op_type](node)
