"""Normalisations that subtract a mean, divide by a spread, and then scale and shift."""

from collections.abc import Sequence

import numpy as np

from onnx_ops.autodiff.broadcasting import unbroadcast
from onnx_ops.autodiff.registry import Cotangents, Gradients, vjp
from onnx_ops.autodiff.rules.conv.rules import channel_sums
from onnx_ops.autodiff.walk import pullback
from onnx_ops.graph import Node, Tensor, op, reshape_like
from onnx_ops.graph.nodes import all_outputs


def standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """`x` with mean 0 and variance 1 over `axes`, and the inverse of its deviation."""
    centred = x - x.mean(axes, keepdims=True)
    inverse = op.Reciprocal(op.Sqrt((centred * centred).mean(axes, keepdims=True) + epsilon))
    return centred * inverse, inverse


def through_standardising(g: Tensor, unit: Tensor, inverse: Tensor, axes: Sequence[int]) -> Tensor:
    along_unit = (g * unit).mean(axes, keepdims=True)
    return (g - g.mean(axes, keepdims=True) - unit * along_unit) * inverse


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.astype(x.dtype).unsqueeze(*range(1, x.rank - 1))


def _trailing_axes(node: Node) -> range:
    return range(node.attr("axis") % node.input.rank, node.input.rank)


@vjp("LayerNormalization", all_outputs=True)
def layer_norm(node: Node, cotangents: Cotangents) -> Gradients:
    x, scale, *bias = node.operands
    axes, epsilon = _trailing_axes(node), node.attr("epsilon")
    g, *of_statistics = cotangents
    if g is None or any(other is not None for other in of_statistics):

        def spelled_out(x: Tensor, scale: Tensor, *bias: Tensor) -> list[Tensor]:
            unit, inverse = standardised(x, axes, epsilon)
            statistics = [x.mean(axes, keepdims=True), inverse]
            results = [sum(bias, unit * scale), *statistics]
            return [y.astype(out.dtype) for y, out in zip(results, node.outputs, strict=False)]

        return pullback(spelled_out, node.operands, cotangents)
    if x.dtype == np.float32:
        _, mean, inverse = all_outputs(node, 3)
        unit = (x - mean) * inverse
    else:  # the node's own statistics have only float32 precision
        unit, inverse = standardised(x, axes, epsilon)
    for_x = through_standardising(g * scale, unit, inverse, axes)
    return for_x, unbroadcast(g * unit, scale), *(unbroadcast(g, b) for b in bias)


@vjp("RMSNormalization")
def rms_norm(node: Node, g: Tensor) -> Gradients:
    x, scale = node.operands
    axes, g = _trailing_axes(node), g.astype(x.dtype)
    inverse = op.Reciprocal(op.Sqrt((x * x).mean(axes, keepdims=True) + node.attr("epsilon")))
    unit, scaled = x * inverse, g * scale.astype(x.dtype)
    for_x = (scaled - unit * (scaled * unit).mean(axes, keepdims=True)) * inverse
    return for_x, unbroadcast(g * unit, scale).astype(scale.dtype)


@vjp("InstanceNormalization", "GroupNormalization")
def group_norm(node: Node, g: Tensor) -> Gradients:
    x, scale, _ = node.operands
    groups = node.attr("num_groups") or 0  # 0 makes Reshape keep the channels

    def grouped(values: Tensor) -> Tensor:
        return op.Reshape(values, [0, groups, -1])

    unit, inverse = standardised(grouped(x), [2], node.attr("epsilon"))
    for_x = through_standardising(grouped(g * per_channel(scale, x)), unit, inverse, [2])
    return reshape_like(for_x, x), channel_sums(g * reshape_like(unit, x)), channel_sums(g)


@vjp("BatchNormalization", all_outputs=True)
def batch_norm(node: Node, cotangents: Cotangents) -> Gradients:
    g = cotangents[0]
    if node.attr("training_mode") or g is None or node.input.rank < 2:
        return pullback(lambda *inputs: _batch_norm(node, *inputs), node.inputs, cotangents)
    x, *stored = node.operands
    scale, _, mean, variance = (values.astype(x.dtype) for values in stored)
    inverse = op.Reciprocal(op.Sqrt(variance + node.attr("epsilon")))
    gain = scale * inverse
    for_bias = channel_sums(g)
    for_scale = channel_sums(g * (x - per_channel(mean, x))) * inverse
    found = for_scale, for_bias, -for_bias * gain, -0.5 * for_scale * gain * inverse
    return g * per_channel(gain, x), *(
        a.astype(b.dtype) for a, b in zip(found, stored, strict=True)
    )


def _batch_norm(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor, *stored: Tensor
) -> list[Tensor]:
    mean, variance = (per_channel(values, x) for values in stored)
    running = []
    if node.attr("training_mode"):
        axes, momentum = [0, *range(2, x.rank)], node.attr("momentum")
        mean = x.mean(axes, keepdims=True)
        variance = ((x - mean) * (x - mean)).mean(axes, keepdims=True)
        running = [
            old * momentum + new.reshape(-1).astype(old.dtype) * (1 - momentum)
            for old, new in zip(stored, (mean, variance), strict=True)
        ]
    gain = per_channel(scale, x) / op.Sqrt(variance + node.attr("epsilon"))
    return [(x - mean) * gain + per_channel(bias, x), *running]
