"""The scales and ranges of QuantizeLinear and DequantizeLinear nodes."""

import ml_dtypes

from onnx_ops.graph.builder import op
from onnx_ops.graph.helpers import arange
from onnx_ops.graph.nodes import Node, Tensor, constant, standard_outputs


def spread(node: Node, values: Tensor) -> Tensor:
    """The node's scale or zero point, shaped to broadcast against its first input."""
    x, axis = node.input, node.attr("axis")
    if values.shape in ((), (1,)):
        return values.reshape() if values.rank else values
    if block := node.attr("block_size"):
        return op.Gather(values, arange(x.size(axis)) // block, axis=axis)
    return values.unsqueeze(*range(1, x.rank - axis % x.rank))


def level_range(node: Node) -> tuple[Tensor, Tensor]:
    """The lowest and the highest level of a QuantizeLinear, counted from its zero point."""
    levels, dtype = node.output, node.input.dtype
    limits = (ml_dtypes.finfo if levels.is_float else ml_dtypes.iinfo)(levels.dtype)
    zero = constant(0, dtype)
    if (given := node.optional(2)) is not None:
        # DequantizeLinear has kernels for more of these types than Cast has.
        (real,) = standard_outputs("DequantizeLinear", [given, constant(1.0)], {}, opset=node.opset)
        zero = spread(node, real.astype(dtype))
    return float(limits.min) - zero, float(limits.max) - zero
