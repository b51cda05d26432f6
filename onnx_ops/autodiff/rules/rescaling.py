"""Dropout, and the normalisations that have no weights."""

from onnx_ops.autodiff.registry import Gradients, lowering, vjp
from onnx_ops.autodiff.rules._pointwise import indicator, ratio_or_zero
from onnx_ops.autodiff.rules._routing import pad_axes
from onnx_ops.graph import Node, Tensor, constant, op, reshape_like


@vjp("Dropout")
def dropout(node: Node, g: Tensor) -> Gradients:
    ratio, training = node.optional(1), node.optional(2)
    if training is None or not node.is_random:
        return g, None
    ratio = constant(0.5, g.dtype) if ratio is None else ratio
    active = indicator(training, g)
    scale = 1 / (1 - ratio.astype(g.dtype) * active)
    ratio_grad = ((g * node.output).sum() * scale * active).astype(ratio.dtype)
    return g * (indicator(node.outputs[1], g) * scale), reshape_like(ratio_grad, ratio)


@vjp("LpNormalization")
def lp_normalization(node: Node, g: Tensor) -> Tensor:
    x, y, axis = node.input, node.output, node.attr("axis")
    norm_slope = op.Sign(x) if node.attr("p") == 1 else y
    norm = (x * norm_slope).sum(axis, keepdims=True)
    return ratio_or_zero(g - norm_slope * (g * y).sum(axis, keepdims=True), norm)


@lowering("MeanVarianceNormalization")
def mean_variance_normalization(node: Node) -> Tensor:
    axes = node.attr("axes")
    centred = node.input - node.input.mean(axes, keepdims=True)
    return ratio_or_zero(centred, op.Sqrt((centred * centred).mean(axes, keepdims=True)))


@vjp("LRN")
def local_response_normalization(node: Node, g: Tensor) -> Tensor:
    x, size, beta = node.input, int(node.attr("size")), float(node.attr("beta"))
    weight, before, after = float(node.attr("alpha")) / size, (size - 1) // 2, size // 2
    base = _sum_of_channels(x * x, before, after) * weight + node.attr("bias")
    neighbours = _sum_of_channels(g * node.output / base, after, before)
    return g * op.Exp(op.Log(base) * -beta) - x * neighbours * (2 * weight * beta)


def _sum_of_channels(x: Tensor, before: int, after: int) -> Tensor:
    padded, reach = pad_axes(x, {1: (before, after)}), before + after
    windows = (padded[:, start : (start - reach) or None] for start in range(reach + 1))
    return reshape_like(op.Sum(*windows), x)
