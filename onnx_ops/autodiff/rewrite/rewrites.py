"""The groups that `rewrite_for_gradient` looks for. Each gets new outputs or a custom VJP."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnx_ops.autodiff.broadcasting import unbroadcast
from onnx_ops.autodiff.products import transposed_product
from onnx_ops.autodiff.registry import LOWERINGS, RULES, Cotangents, custom_vjp
from onnx_ops.autodiff.rewrite.patterns import Match, Matcher, Pattern
from onnx_ops.autodiff.rules._pointwise import above
from onnx_ops.autodiff.rules.activations import hard_swish_slope
from onnx_ops.graph import Node, Tensor, op
from onnx_ops.graph.control import as_list
from onnx_ops.graph.schemas import first_opset

# Folding trades passes over a layer's outputs for passes over its weights. With more weights than
# this behind each output channel, small batches lose by it.
MAX_FOLDED_FAN_IN = 1200

Rewrite = Callable[[Node, Match, Matcher], Tensor | Sequence[Tensor] | None]
REWRITES: dict[str, list[tuple[Pattern, Rewrite]]] = {}


def _rewrites(*patterns: tuple[object, ...]) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for pattern in patterns:
            REWRITES.setdefault(str(pattern[0]), []).append((pattern, rewrite))
        return rewrite

    return register


_CONV = ("Conv", "x", "weight", ...)


@_rewrites(("Add", _CONV, "other"), ("Mul", _CONV, "other"), ("BatchNormalization", _CONV, ...))
def _fold_into_conv(node: Node, found: Match, matcher: Matcher) -> Tensor | None:
    """A scale or shift for each channel acts on the weights, and so does its gradient."""
    conv = found.nodes[1]
    x, weight, *given = conv.operands
    filters, *per_filter = weight.shape
    sizes = [size for size in per_filter if isinstance(size, int)]
    if len(sizes) < len(per_filter) or not isinstance(filters, int) or node.attr("training_mode"):
        return None
    if node.op_type != "Add" and math.prod(sizes) > MAX_FOLDED_FAN_IN:
        return None
    others = [other for other in node.operands if other is not conv.output]
    if len(others) != len(node.operands) - 1 or any(other.dtype != x.dtype for other in others):
        return None
    bias = given[0] if given else np.zeros(filters, x.dtype)
    if node.op_type == "BatchNormalization":
        scale, shift, mean, variance = others
        gain = scale / op.Sqrt(variance + node.attr("epsilon"))
        bias = (bias - mean) * gain + shift
    else:
        shape = (1,) * (x.rank - others[0].rank) + others[0].shape
        if len(shape) > x.rank or shape[1] not in (1, filters) or {shape[0], *shape[2:]} != {1}:
            return None
        gain = others[0].reshape(-1)
        if node.op_type == "Add":
            return op.Conv(x, weight, bias + gain, **conv.attrs)
        bias = bias * gain
    return op.Conv(x, weight * gain.unsqueeze(*range(1, x.rank)), bias, **conv.attrs)


_RAMP = ("Clip", ("Add", "x", 3.0), 0.0, 6.0)


@_rewrites(
    ("Div", ("Mul", "x", _RAMP), 6.0),
    ("Mul", ("Mul", "x", _RAMP), 1 / 6),
    ("Mul", "x", ("Div", _RAMP, 6.0)),
)
def _hard_swish(node: Node, found: Match, matcher: Matcher) -> Tensor | None:
    x = found.tensors["x"]
    if x.shape != node.output.shape:
        return None
    y = op.HardSwish(x)
    whole = y.node
    assert whole is not None
    # At a corner Clip passes the gradient on, and HardSwish's own rule does not.
    slope = partial(hard_swish_slope, whole, inner_at_corners=True)
    custom_vjp(y, [x], lambda gs: [g * slope() for g in gs if g is not None])
    return y


def _differentiate_as(op_type: str, node: Node, x: Tensor) -> None:
    if x.shape == node.output.shape:
        whole = Node(op_type, [x], {}, opset=first_opset(op_type), outputs=[node.output])
        rule = RULES["", op_type].function
        custom_vjp(node.output, [x], lambda cotangents: as_list(rule(whole, cotangents[0])))  # type: ignore[arg-type]


def _gelu_patterns() -> Iterator[tuple[object, ...]]:
    for scaled in (("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))):
        gate = ("Add", ("Erf", scaled), 1.0)
        yield ("Mul", ("Mul", "x", gate), 0.5)
        yield ("Mul", ("Mul", "x", 0.5), gate)
        yield ("Mul", ("Mul", gate, 0.5), "x")


@_rewrites(*_gelu_patterns())
def _gelu(node: Node, found: Match, matcher: Matcher) -> None:
    # The nodes stay: Gelu needs opset 20, and onnxruntime fuses them once nothing reads inside.
    _differentiate_as("Gelu", node, found.tensors["x"])


@_rewrites(("Mul", "x", ("Sigmoid", "x")))
def _swish(node: Node, found: Match, matcher: Matcher) -> None:
    y, gate = node.output, found.nodes[1].output
    custom_vjp(
        y,
        [found.tensors["x"]],
        lambda gs: [g * (gate + y * (1 - gate)) for g in gs if g is not None],
    )


@_rewrites(("MaxPool", ("Relu", "x")))
def _pool_first(node: Node, found: Match, matcher: Matcher) -> Tensor | None:
    """The two commute, and the pool leaves fewer elements to mask."""
    # A dilated window can miss the input altogether.
    if len(node.outputs) > 1 or max(node.attr("dilations") or [1]) > 1:
        return None
    return op.Relu(op.MaxPool(found.tensors["x"], **node.attrs))


@_rewrites(("MatMul", ("Softmax", "scores"), "values"))
def _attention(node: Node, found: Match, matcher: Matcher) -> None:
    """Softmax's gradient needs one sum for each row, which the small output gives as well."""
    (weights, values), softmax, scores = node.operands, found.nodes[1], found.tensors["scores"]
    if min(weights.rank, values.rank) < 3 or softmax.attr("axis") not in (-1, weights.rank - 1):
        return
    may_be_masked = not _is_scaled_product(scores, matcher)

    def backward(cotangents: Cotangents) -> list[Tensor]:
        (g,) = (g for g in cotangents if g is not None)
        shares, row_sums = weights, (g * node.output).sum(-1, keepdims=True)
        if may_be_masked:  # as in Softmax's rule, the NaN of a fully masked row must not spread
            shares = above(weights, 0.0, softmax)
            row_sums = op.Where(op.IsNaN(node.output[..., :1]), 0, row_sums)
        spread = g @ values.swapaxes(-1, -2) - row_sums
        for_values = transposed_product(shares, g)
        return [unbroadcast(spread * shares, weights), unbroadcast(for_values, values)]

    custom_vjp(node.output, [scores, values], backward)


def _is_scaled_product(x: Tensor, matcher: Matcher) -> bool:
    if (node := x.node) is None or node.domain:
        return False
    if node.op_type in ("Mul", "Div") and matcher.number(node.operands[1]):
        return _is_scaled_product(node.input, matcher)
    return node.op_type == "MatMul"


@_rewrites(("Div", ("MatMul", "a", "b"), "factor"), ("Mul", ("MatMul", "a", "b"), "factor"))
def _scaled_product(node: Node, found: Match, matcher: Matcher) -> None:
    """Scale the products of the backward pass, which onnxruntime then does for free."""
    product, factor = found.nodes[1], matcher.number(found.tensors["factor"])
    if factor and product.output.shape == node.output.shape:
        scale = 1 / factor if node.op_type == "Div" else factor

        def backward(cotangents: Cotangents) -> list[Tensor]:
            unscaled: Any = RULES["", "MatMul"].function(product, cotangents[0])
            return [g * scale for g in unscaled]

        custom_vjp(node.output, product.operands, backward)


def _layer_norm_patterns() -> Iterator[tuple[object, ...]]:
    centred = ("Sub", "x", ("ReduceMean", "x", "axes"))
    for squares in (("Pow", centred, 2.0), ("Mul", centred, centred)):
        deviation = ("Sqrt", ("Add", ("ReduceMean", squares, "axes again"), "epsilon"))
        yield ("Add", ("Mul", ("Div", centred, deviation), "scale"), "bias")


@_rewrites(*_layer_norm_patterns())
def _layer_norm(node: Node, found: Match, matcher: Matcher) -> Tensor | None:
    x, scale, bias = (found.tensors[name] for name in ("x", "scale", "bias"))
    epsilon = matcher.number(found.tensors["epsilon"])
    for mean in (inner for inner in found.nodes if inner.op_type == "ReduceMean"):
        axes = mean.operands[1].constant
        if axes is None or axes.tolist() not in ([-1], [x.rank - 1]) or not mean.attr("keepdims"):
            return None
    if (
        epsilon is None
        or not scale.shape == bias.shape == x.shape[-1:]
        or x.shape != node.output.shape
    ):
        return None
    return op.LayerNormalization(x, scale, bias, epsilon=epsilon)


@_rewrites(("GRU", ...), ("LSTM", ...))
def _record_gates(node: Node, found: Match, matcher: Matcher) -> Tensor | Sequence[Tensor] | None:
    """onnxruntime's own kernel hides the gates, and computing them again costs a third more."""
    if node.attr("layout") or {"activations", "clip"} & {*node.attrs} or node.attr("input_forget"):
        return None
    return LOWERINGS["", node.op_type](node)
