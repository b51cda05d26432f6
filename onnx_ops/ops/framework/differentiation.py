"""The one gradient rule behind every operator: its `_grad` operator, or else its graph body."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx_ops.autodiff.cotangents import add, or_zeros
from onnx_ops.autodiff.registry import ANY_OPERATOR, vjp
from onnx_ops.autodiff.walk import pullback, through_expansion, wanted
from onnx_ops.errors import GradientError
from onnx_ops.graph.nodes import Node, Tensor, extend
from onnx_ops.graph.overrides import FOREIGN_OUTPUTS
from onnx_ops.graph.reading.importer import OWN_DOMAIN
from onnx_ops.ops.framework.definition import OPERATORS, Operator
from onnx_ops.ops.framework.python_op import PYTHON_DOMAIN, PYTHON_OP, buffer_facts


def impl_of(node: Node) -> str:
    inside = [] if node.function is None else node.function.nodes
    return "python" if any(inner.domain == PYTHON_DOMAIN for inner in inside) else "graph"


def apply_gradient(
    grad: Operator[Any], tensors: Mapping[str, Tensor], attrs: Mapping[str, Any], impl: str
) -> dict[str, Tensor]:
    """Call `grad` on those of a forward call's `tensors` that it takes, in the same manner."""
    inputs = {slot.name: tensors.get(slot.name) for slot in grad.inputs}
    return grad.apply(inputs, attrs, impl if impl in grad.impls else None)


@vjp(ANY_OPERATOR, domain=OWN_DOMAIN, all_outputs=True)
def _rule(node: Node, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    if (operator := OPERATORS.get(node.op_type)) is None:
        return through_expansion(node, cotangents)
    names = [slot.name for slot in operator.inputs]
    inputs = operator.given(dict(zip(names, node.inputs, strict=False)))
    attrs = operator.check_attrs(node.attrs)
    outputs = [slot.name for slot in operator.outputs_for(inputs)]
    pending = {name: g for name, g in zip(outputs, cotangents, strict=False) if g is not None}
    totals: dict[str, Tensor] = {}

    grad = operator.grad
    covered = [] if grad is None else [n for n in outputs if f"{n}_grad" in _input_names(grad)]
    # Paddle's way covers the first output; an input of a fixed float type has no `_grad` either.
    fixed = [s.name for s in operator.inputs if not s.is_value and wanted(inputs.get(s.name))]
    if grad is not None and not fixed and not pending.keys().isdisjoint(covered):
        results = dict(zip(outputs, _all_outputs(operator, node, inputs, attrs), strict=True))
        seeds = {f"{n}_grad": or_zeros(pending.pop(n, None), results[n]) for n in covered}
        found = apply_gradient(grad, inputs | results | seeds, attrs, impl_of(node))
        totals = {name.removesuffix("_grad"): g for name, g in found.items()}

    if pending:
        if operator.body is None or not operator.autodiff:
            raise _refusal(operator, [*pending], fixed)

        def body(*tensors: Tensor) -> list[Tensor]:
            return operator.expand(dict(zip(inputs, tensors, strict=True)), attrs, "graph")

        parts = pullback(body, list(inputs.values()), [pending.get(name) for name in outputs])
        for name, g in zip(inputs, parts, strict=True):
            if g is not None:
                totals[name] = add(totals[name], g) if name in totals else g
    return [totals.get(name) for name in names]


def _input_names(operator: Operator[Any]) -> list[str]:
    return [slot.name for slot in operator.inputs]


def _all_outputs(
    operator: Operator[Any], node: Node, inputs: Mapping[str, Tensor], attrs: Mapping[str, Any]
) -> list[Tensor]:
    """A file leaves out the outputs that nothing reads."""
    if len(node.outputs) == len(operator.outputs_for(inputs)):
        return node.outputs
    whole = next(iter(operator.apply(inputs, attrs, impl_of(node)).values())).node
    assert whole is not None
    missing = [x.facts for x in whole.outputs[len(node.outputs) :]]
    return [*node.outputs, *extend(node, missing, function=whole.function, inputs=whole.inputs)]


def _refusal(
    operator: Operator[Any], outputs: Sequence[str], fixed: Sequence[str]
) -> GradientError:
    if operator.grad is not None and fixed:
        return GradientError(f"its input {fixed[0]!r} has no gradient", remedy="Declare it `float`")
    if operator.grad is not None or not operator.autodiff:
        return GradientError(
            f"its output {outputs[0]!r} has no gradient, which a second derivative also needs"
        )
    return GradientError(
        "it is a Python op without a gradient",
        remedy=f"Give it one with @{operator.name}.gradient, or a body with @{operator.name}.graph",
    )


@vjp(PYTHON_OP, domain=PYTHON_DOMAIN, all_outputs=True)
def _undefined_python_op(node: Node, cotangents: Sequence[Tensor | None]) -> None:
    """Reached only if the function around the op was inlined, for want of its operator."""
    raise GradientError(
        "it calls a Python operator that is not defined",
        remedy="Import its module first, or name that with --plugin",
    )


FOREIGN_OUTPUTS[PYTHON_DOMAIN, PYTHON_OP] = lambda node, declared: buffer_facts()
