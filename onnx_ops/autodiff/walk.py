"""Reverse mode: find the path, apply each node's rule, accumulate, and undo broadcasts."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

from onnx_ops.autodiff.broadcasting import unbroadcast
from onnx_ops.autodiff.cotangents import add, cotangent_type
from onnx_ops.autodiff.expansion import expansion
from onnx_ops.autodiff.quantised_path import as_floats, on_floats
from onnx_ops.autodiff.refusals import refusal
from onnx_ops.autodiff.registry import Cotangents, Gradients, find_rule
from onnx_ops.autodiff.scheduling import delay_until_cotangent, input_dependent, weight_first
from onnx_ops.errors import GradientError, OnnxOpsError
from onnx_ops.graph.activity import active_tensors, is_level
from onnx_ops.graph.builder import op
from onnx_ops.graph.control import conflict
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.graph.nodes import Node, Tensor, made_since, next_serial
from onnx_ops.graph.overrides import is_overridden
from onnx_ops.graph.reading.fused import is_quantised
from onnx_ops.graph.scopes import name_prefix, setting

_active: ContextVar[set[Tensor]] = ContextVar("active")


def wanted(tensor: Tensor | None) -> bool:
    """Inside a rule: whether the walk needs a gradient for this input."""
    return tensor in _active.get()


def backward(
    seeds: Mapping[Tensor, Tensor], wrt: Sequence[Tensor], *, since: int = -1
) -> list[Tensor | None]:
    """The gradient for each of `wrt`, given the cotangents in `seeds`. `None` stands for zero.

    Only nodes made after the serial number `since` are walked.
    """
    nodes = made_since(seeds, since)
    active, forward = active_tensors(nodes, wrt), input_dependent(nodes)
    totals = {tensor: g for tensor, g in seeds.items() if tensor in active}
    errors: dict[Node, OnnxOpsError] = {}
    for node in reversed(nodes):
        if totals.keys().isdisjoint(node.outputs) or active.isdisjoint(node.sources):
            continue
        try:
            _refuse_low_precision(node, active)
            with setting(_active, active), setting(name_prefix, f"{node.label}/grad/"):
                for source, g in _timely_gradients(node, totals, forward):
                    totals[source] = add(totals[source], g) if source in totals else g
        except OnnxOpsError as error:
            errors[node] = error
            # Behind a blocker the walk goes on, only to find the other ones.
            totals |= {x: stand_in(x) for x in active.intersection(node.sources)}
    if errors:
        raise refusal(nodes, errors)
    return [totals.get(tensor) for tensor in wrt]


def stand_in(tensor: Tensor) -> Tensor:
    """What takes the place of a derivative that a blocker withholds."""
    return Tensor(replace(tensor.facts, dtype=cotangent_type(tensor), known=None))


def pullback(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    cotangents: Cotangents,
    wrt: Sequence[bool] | None = None,
) -> list[Tensor | None]:
    """Make `function(*inputs)` afresh, and return its partial derivatives for `cotangents`.

    `wrt` picks the inputs; inside a rule it defaults to the wanted ones.
    """
    picked = [wanted(x) for x in inputs] if wrt is None else wrt
    aliases = [None if x is None else op.Identity(x) for x in inputs]
    since = next_serial()
    seeds: dict[Tensor, Tensor] = {}
    for output, g in zip(function(*aliases), cotangents, strict=False):
        if g is not None:
            g = _shaped_like(g, output)
            seeds[output] = add(seeds[output], g) if output in seeds else g
    chosen = [x for x, pick in zip(aliases, picked, strict=True) if x is not None and pick]
    found = dict(zip(chosen, backward(seeds, chosen, since=since), strict=True))
    return [None if x is None else found.get(x) for x in aliases]


def through_expansion(node: Node, cotangents: Cotangents) -> list[Tensor | None]:
    """The gradients of a node without a rule, from the simpler operators that it stands for."""
    if (expand := expansion(node)) is None:
        raise GradientError(
            "it has no gradient rule",
            remedy="Register one with onnx_ops.autodiff.vjp, or leave what feeds it out of `wrt`",
        )
    if node.is_random:
        raise GradientError("it draws random numbers, which the backward pass cannot repeat")
    return pullback(lambda *x: expand(replace(node, inputs=list(x))), node.inputs, cotangents)


def _refuse_low_precision(node: Node, active: set[Tensor]) -> None:
    if node.op_type not in ("Cast", "CastLike", "Identity"):
        for tensor in active.intersection(node.outputs):
            if tensor.is_float and tensor.dtype.itemsize == 2:
                raise GradientError(
                    f"it computes in {tensor.dtype}, where gradients underflow",
                    remedy="Convert the model first, with `onnx-ops to-float32`",
                )


def _timely_gradients(
    node: Node, totals: Mapping[Tensor, Tensor], forward: set[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    since, cotangents = next_serial(), [totals.get(x) for x in node.outputs]
    pairs = _node_gradients(node, cotangents)
    results = [g for _, g in pairs]
    if (first := next((g for g in cotangents if g is not None), None)) is not None:
        results = delay_until_cotangent(results, since, first, forward)
    return [(x, g) for (x, _), g in zip(pairs, weight_first(node, results), strict=True)]


def _node_gradients(node: Node, cotangents: Cotangents) -> list[tuple[Tensor, Tensor]]:
    """Pairs of a wanted source of `node` and what the node adds to its gradient."""
    sources = [*node.inputs, *node.captures]
    result: Gradients
    rule = None
    if node.custom_vjp is not None and (result := node.custom_vjp[1](cotangents)) is not None:
        sources = list(node.custom_vjp[0])
    elif _runs_on_levels(node):
        picked = list(map(wanted, node.inputs))
        result = pullback(partial(on_floats, node), as_floats(node, picked), cotangents, picked)
    elif (rule := find_rule(node)) is not None:
        if not rule.all_outputs and any(g is not None for g in cotangents[1:]):
            raise GradientError("only its first output has a gradient")
        result = rule.function(node, list(cotangents) if rule.all_outputs else cotangents[0])
    else:
        result = through_expansion(node, cotangents)
    gradients = list(result) if isinstance(result, Sequence) else [result]
    pairs = []
    for index, source in enumerate(sources):
        if source is not None and wanted(source):
            if index >= len(gradients):
                raise GradientError(f"its input {index} ({source}) has no gradient")
            if (g := gradients[index]) is not None:
                g = unbroadcast(g, source) if rule is not None and rule.broadcasts else g
                pairs.append((source, _shaped_like(g, source)))
    return pairs


def _runs_on_levels(node: Node) -> bool:
    """Whether it is an operator that knows nothing of quantisation, yet passes levels on."""
    knows = (
        node.op_type in ("Cast", "DequantizeLinear") or is_quantised(node) or is_overridden(node)
    )
    return not knows and any(wanted(x) and is_level(x) for x in node.sources)


def _shaped_like(g: Tensor, tensor: Tensor) -> Tensor:
    if not isinstance(g, Tensor):
        raise GradientError(f"its rule returned {g!r}, not a tensor")
    types = (g.facts.dtype, cotangent_type(tensor))
    typed = all(dtype is not None for dtype in types)
    if (typed and types[0] != types[1]) or conflict(g.facts.shape, tensor.facts.shape):
        raise GradientError(f"its rule returned {g} as the gradient of {tensor}")
    return g if g.facts.shape == tensor.facts.shape else assume_shape(g, tensor.facts.shape)
