"""Rewrite a forward pass, before it is differentiated, into one with a cheaper gradient.

Values stay the same up to rounding. The graph is changed in place and only for the given `wrt`,
so it must be the caller's own, such as one that it has just imported.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from onnx_ops.autodiff.patterns import Match, Matcher, Pattern
from onnx_ops.autodiff.registry import LOWERINGS, RULES, shortcut
from onnx_ops.graph import Node, Tensor, op
from onnx_ops.graph.control import as_list
from onnx_ops.graph.nodes import ancestors, name_prefix, next_serial, setting
from onnx_ops.graph.schemas import first_opset

# Folding trades passes over a layer's outputs for passes over its weights. With more weights than
# this behind each output channel, small batches lose by it.
MAX_FOLDED_FAN_IN = 1200

Rewrite = Callable[[Node, Match, Matcher], Tensor | Sequence[Tensor] | None]
_REWRITES: dict[str, list[tuple[Pattern, Rewrite]]] = {}


def streamline(outputs: Iterable[Tensor], wrt: Sequence[Tensor]) -> None:
    outputs = list(outputs)
    nodes = ancestors(outputs)
    matcher = Matcher(nodes, outputs, wrt)
    for node in nodes:
        if node.output not in matcher.varying or node.output.facts.dtype != np.float32:
            continue
        since = next_serial()
        with setting(name_prefix, f"{node.label}/"):
            replaced = next(_replacements(node, matcher), None)
        if replaced is not None:
            _replace(node, *replaced, since, matcher)


def _replacements(node: Node, matcher: Matcher) -> Iterator[tuple[Match, list[Tensor]]]:
    for pattern, rewrite in _REWRITES.get(node.op_type, []):
        found = matcher.match(pattern, node.output)
        if found is None or any(x.facts.shape is None for old in found.nodes for x in old.operands):
            continue
        if (result := rewrite(node, found, matcher)) is not None:
            yield found, as_list(result)


def _replace(node: Node, found: Match, results: list[Tensor], since: int, matcher: Matcher) -> None:
    """Let new nodes, in the old node's place in the order, make the old node's outputs."""
    results = [op.Identity(x) if len(results) > 1 else x for x in results]
    made = ancestors(results, lambda new: new.serial > since)
    for old in found.nodes:
        matcher.forget(old)
    for count, new in enumerate(made, 1):
        new.serial = node.serial - 1 + count / len(made)
        matcher.note(new)
    for tensor, result in zip(node.outputs, results, strict=False):
        assert result.node is not None
        tensor.node, result.node.outputs[0] = result.node, tensor
    if len(results) == 1 and node.output.node is not None:
        node.output.node.name = node.name


def _rewrites(*patterns: tuple[object, ...]) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for pattern in patterns:
            _REWRITES.setdefault(str(pattern[0]), []).append((pattern, rewrite))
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
    return op.HardSwish(x) if x.shape == node.output.shape else None


def _differentiate_as(op_type: str, node: Node, x: Tensor) -> None:
    if x.shape == node.output.shape:
        whole = Node(op_type, [x], {}, opset=first_opset(op_type), outputs=[node.output])
        rule = RULES["", op_type].function
        shortcut(node.output, [x], lambda cotangents: as_list(rule(whole, cotangents[0])))  # type: ignore[arg-type]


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
    shortcut(
        y,
        [found.tensors["x"]],
        lambda gs: [g * (gate + y * (1 - gate)) for g in gs if g is not None],
    )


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
    """onnxruntime's own kernel hides the gates, and computing them again costs a quarter more."""
    if node.attr("layout") or {"activations", "clip"} & {*node.attrs} or node.attr("input_forget"):
        return None
    return LOWERINGS["", node.op_type](node)
