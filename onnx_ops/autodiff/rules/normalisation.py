"""Normalisations that subtract a mean, divide by a spread, and then scale and shift."""

from collections.abc import Sequence

import numpy as np

from onnx_ops.autodiff.broadcasting import unbroadcast
from onnx_ops.autodiff.fusion import can_fuse, fused, fused_gradient, fusing
from onnx_ops.autodiff.registry import Cotangents, Gradients, vjp
from onnx_ops.autodiff.rules.conv.rules import channel_sums
from onnx_ops.autodiff.walk import pullback, through_expansion, wanted
from onnx_ops.graph import Node, Tensor, op, reshape_like
from onnx_ops.graph.nodes import all_outputs
from onnx_ops.graph.overrides import OVERRIDDEN
from onnx_ops.graph.schemas import FUSED_DOMAIN
from onnx_ops.graph.scopes import setting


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
    if x.dtype != np.float32:  # the node's own statistics have only float32 precision
        return _layer_norm_gradients(g, *standardised(x, axes, epsilon), axes, scale, *bias)

    def from_statistics(
        g: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, *weights: Tensor
    ) -> list[Tensor]:
        return _layer_norm_gradients(g, (x - mean) * inverse, inverse, axes, *weights)

    saved = [x, *all_outputs(node, 3)[1:]]
    if can_fuse(g, *saved) and _are_rows(axes, scale, *bias) and _wants_a_prefix(node):
        return fused_gradient(
            "LayerNormGrad", lambda *a: from_statistics(*a, a[-1]), g, saved, scale
        )
    return from_statistics(g, *saved, scale, *bias)


def _layer_norm_gradients(
    g: Tensor, unit: Tensor, inverse: Tensor, axes: Sequence[int], scale: Tensor, *bias: Tensor
) -> list[Tensor]:
    for_x = through_standardising(g * scale, unit, inverse, axes)
    return [for_x, unbroadcast(g * unit, scale), *(unbroadcast(g, b) for b in bias)]


def _wants_a_prefix(node: Node) -> bool:
    """A function computes every gradient that comes before a wanted one."""
    needs = list(map(wanted, node.operands))
    return needs == sorted(needs, reverse=True)


def _are_rows(axes: Sequence[int], scale: Tensor, *bias: Tensor) -> bool:
    """Whether one axis is normalised, and the weights have one value for each place along it."""
    shape = scale.facts.shape or ()
    is_row = len(axes) == len(shape) == 1 and isinstance(shape[0], int) and shape[0] > 1
    return is_row and all(b.facts.shape == shape for b in bias)


def inverse_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return op.Reciprocal(op.Sqrt((x * x).mean(axes, keepdims=True) + epsilon))


def through_rms(g: Tensor, unit: Tensor, inverse: Tensor, axes: Sequence[int]) -> Tensor:
    """The gradient of `x`, from that of `unit = x * inverse_rms(x)`."""

    def untilted(g: Tensor, unit: Tensor, inverse: Tensor) -> Tensor:
        return (g - unit * (g * unit).mean(axes, keepdims=True)) * inverse

    if len(axes) == 1 and g.shape == unit.shape:
        return fused_gradient("RMSUnitGrad", untilted, g, [unit, inverse])[0]
    return untilted(g, unit, inverse)


@vjp("RMSNormalization")
def rms_norm(node: Node, g: Tensor) -> Gradients:
    x, scale = node.operands
    axes, g = _trailing_axes(node), g.astype(x.dtype)
    unit = x * (inverse := inverse_rms(x, axes, node.attr("epsilon")))
    for_x = through_rms(g * scale.astype(x.dtype), unit, inverse, axes)
    return for_x, unbroadcast(g * unit, scale).astype(scale.dtype)


@vjp("InstanceNormalization", "GroupNormalization")
def group_norm(node: Node, g: Tensor) -> Gradients:
    x, scale, _ = node.operands
    groups, epsilon = node.attr("num_groups") or 0, node.attr("epsilon")

    def grouped(values: Tensor) -> Tensor:
        return op.Reshape(values, [0, groups, -1])  # 0 keeps the channels

    def gradients(g: Tensor, x: Tensor, scale: Tensor) -> list[Tensor]:
        unit, inverse = standardised(grouped(x), [2], epsilon)
        for_x = through_standardising(grouped(g * per_channel(scale, x)), unit, inverse, [2])
        return [reshape_like(for_x, x), channel_sums(g * reshape_like(unit, x)), channel_sums(g)]

    if not _wants_a_prefix(node):
        return gradients(g, x, scale)
    attrs = {"epsilon": epsilon, "num_groups": groups}
    return fused_gradient("GroupNormGrad", gradients, g, [x], scale, **attrs)


def channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean, and the sum of its squares about that."""
    axes = [0, *range(2, x.rank)]
    centre = x.mean(axes, keepdims=True)
    return centre.squeeze(*axes), op.ReduceSumSquare(x - centre, axes, keepdims=0)


def normalised_by_moments(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> list[Tensor]:
    """BatchNormalization by the batch's own mean and biased variance, and these two."""

    def forward(x: Tensor, scale: Tensor, bias: Tensor) -> list[Tensor]:
        mean, squares = channel_moments(x)
        moments = [mean, squares / (op.Size(x) // x.size(1)).astype(x.dtype)]
        return [op.BatchNormalization(x, scale, bias, *moments, epsilon=epsilon), *moments]

    # A rule of ours would pass by the user's.
    with setting(fusing, x.rank > 2 and ("", "BatchNormalization") not in OVERRIDDEN):
        return fused("BatchNorm", forward, x, scale, bias, epsilon=epsilon)


@vjp("BatchNorm", domain=FUSED_DOMAIN, all_outputs=True)
def through_moments(node: Node, cotangents: Cotangents) -> Gradients:
    (x, scale, _), epsilon = node.operands, node.attr("epsilon")
    g, *of_moments = cotangents
    if g is None or any(other is not None for other in of_moments):
        return through_expansion(node, cotangents)

    def gradients(
        g: Tensor, x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor
    ) -> list[Tensor]:
        inverse, centred = op.Reciprocal(op.Sqrt(variance + epsilon)), x - per_channel(mean, x)
        for_scale, for_bias = channel_sums(g * centred) * inverse, channel_sums(g)
        count = (op.Size(x) // x.size(1)).astype(x.dtype)
        shift, tilt = (per_channel(total / count, x) for total in (for_bias, for_scale * inverse))
        return [(g - shift - centred * tilt) * per_channel(scale * inverse, x), for_scale, for_bias]

    others = [*node.outputs[1:], scale]
    return fused_gradient("BatchNormGrad", gradients, g, [x], *others, epsilon=epsilon)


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
