"""Forward layers that become one function each, for the sake of their native kernels."""

from collections.abc import Mapping
from typing import Any

from onnx_ops.autodiff.fusion import can_fuse, fused, fused_gradient
from onnx_ops.autodiff.registry import Cotangents, custom_vjp
from onnx_ops.autodiff.rules._windows import Window, spatial_sizes
from onnx_ops.autodiff.rules.activations import hard_swish_slope
from onnx_ops.autodiff.rules.conv.rules import conv
from onnx_ops.autodiff.rules.normalisation import inverse_rms, through_rms
from onnx_ops.autodiff.rules.pooling import to_winners
from onnx_ops.graph import Node, Tensor, op


def depthwise_conv(attrs: Mapping[str, Any], *operands: Tensor) -> Tensor | None:
    """The Conv of these attributes and operands, if it has one filter for each channel."""
    plain = Node("Conv", list(operands), dict(attrs))
    if not can_fuse(*operands) or plain.attr("auto_pad") != "NOTSET":
        return None
    window, weight = Window.declared(plain, operands[1]), operands[1]
    if not window.is_depthwise(weight) or (native := window.native_attrs) is None:
        return None
    native["group"] = window.groups
    (y,) = fused("DepthwiseConv", lambda *x: op.Conv(*x, **native), *operands, **native)
    custom_vjp(y, list(operands), lambda gs: conv(plain, _only(gs)))
    return y


def max_pool(attrs: Mapping[str, Any], x: Tensor) -> Tensor | None:
    """The MaxPool of these attributes, which also notes where each maximum was."""
    plain = Node("MaxPool", [x], dict(attrs))
    window = Window.declared(plain)
    is_usual = plain.attr("auto_pad") == "NOTSET" and max(window.dilations) == 1
    if not is_usual or plain.attr("ceil_mode") or not can_fuse(x):
        return None
    if (native := window.native_attrs) is None:
        return None

    def pool(x: Tensor) -> list[Tensor]:
        return op.MaxPool.all(x, outputs=2, **native)

    def scatter(g: Tensor, winners: Tensor, sizes: Tensor) -> Tensor:
        return to_winners(g, winners, [g.size(0), g.size(1), *spatial_sizes(x, sizes)])

    y, winners = fused("MaxPoolWithIndices", pool, x, **native)
    custom_vjp(
        y, [x], lambda gs: fused("MaxPoolGrad", scatter, _only(gs), winners, op.Shape(x, start=2))
    )
    return y


def scaled_hard_swish(activation: Node, scale: Tensor, shift: Tensor) -> Tensor | None:
    """`HardSwish(x) * scale + shift` for two single numbers, as PP-LCNetV3 learns them."""
    x = activation.input
    if not can_fuse(x, scale, shift) or any(
        set(number.shape) - {1} or number.rank > x.rank for number in (scale, shift)
    ):
        return None
    scale, shift = scale.reshape(), shift.reshape()
    # Only a HardSwish that stands for a Clip has a rule of its own.
    inner = activation.custom_vjp is not None

    def forward(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return op.HardSwish(x) * scale + shift

    def backward(g: Tensor, x: Tensor, scale: Tensor) -> list[Tensor]:
        slope = hard_swish_slope(x, activation, inner_at_corners=inner)
        return [g * scale * slope, (g * op.HardSwish(x)).sum(), g.sum()]

    def rule(gs: Cotangents) -> list[Tensor]:
        name = "ScaledHardSwishGrad"
        return fused_gradient(name, backward, _only(gs), [x], scale, inner_at_corners=int(inner))

    (y,) = fused("ScaledHardSwish", forward, x, scale, shift)
    custom_vjp(y, [x, scale, shift], rule)
    return y


def gated_swish(x: Tensor, up: Tensor) -> Tensor | None:
    """`x * Sigmoid(x) * up`, as in SwiGLU. The backward pass needs only these two."""
    if not can_fuse(x, up) or x.shape != up.shape:
        return None

    def backward(g: Tensor, x: Tensor, up: Tensor) -> list[Tensor]:
        swish = x * (gate := op.Sigmoid(x))
        return [g * up * (gate + swish * (1 - gate)), g * swish]

    (y,) = fused("GatedSwish", lambda x, up: x * op.Sigmoid(x) * up, x, up)
    custom_vjp(
        y, [x, up], lambda gs: fused_gradient("GatedSwishGrad", backward, _only(gs), [x, up])
    )
    return y


def rms_unit(x: Tensor, epsilon: float) -> Tensor | None:
    """Each row of `x` over its root mean square: RMSNorm without its scale."""
    if not can_fuse(x):
        return None

    def forward(x: Tensor) -> list[Tensor]:
        inverse = inverse_rms(x, [-1], epsilon)
        return [x * inverse, inverse]

    def rule(gs: Cotangents) -> list[Tensor] | None:
        g, of_inverse = gs
        if g is None or of_inverse is not None:
            return None
        return [through_rms(g, unit, inverse, [-1])]

    unit, inverse = fused("RMSUnit", forward, x, epsilon=epsilon)
    custom_vjp(unit, [x], rule)
    return unit


def _only(cotangents: Cotangents) -> Tensor:
    assert cotangents[0] is not None
    return cotangents[0]
