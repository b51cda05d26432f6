"""Which ONNX operators have a gradient, read from the registry."""

from typing import Any

import onnx

from onnx_ops.autodiff.registry import LOWERINGS, RULES
from onnx_ops.graph.activity import QUANTISERS, ZERO_GRADIENT
from onnx_ops.graph.reading import fused
from onnx_ops.graph.reading.quantised import QUANTISED_OPERATORS
from onnx_ops.graph.schemas import find_schema

# The newest opset that onnxruntime loads. onnx itself is usually one ahead.
NEWEST_OPSET = 28
# The importer turns these into the operators that replaced them.
_SUPERSEDED = ("Scatter", "Upsample")


def differentiable_operators() -> dict[str, str]:
    """Each operator that a gradient passes through, in order, and where its gradient comes from.

    The source is "rule", "lowering", "function body" or "zero". A name outside the standard domain
    has its domain in front.
    """
    found = {("", name): "function body" for name in _with_function_body()}
    found |= {("", name): "lowering" for name in _SUPERSEDED}
    found |= dict.fromkeys([*fused.FUSED_OPERATORS, *QUANTISED_OPERATORS, *LOWERINGS], "lowering")
    found |= dict.fromkeys(RULES, "rule")
    found |= dict.fromkeys(ZERO_GRADIENT, "zero")
    return {
        f"{domain}.{name}" if domain else name: source
        for (domain, name), source in sorted(found.items())
        if domain in ("", "com.microsoft")
    }


def _with_function_body() -> list[str]:
    """The standard operators that ONNX defines as functions, from floats to floats."""
    names = {schema.name for schema in onnx.defs.get_all_schemas()} - QUANTISERS
    schemas: list[Any] = [find_schema(name, NEWEST_OPSET) for name in names]
    return [
        schema.name
        for schema in schemas
        if schema is not None
        and (schema.has_function or schema.has_context_dependent_function)
        and all(_holds_floats(formals[0]) for formals in (schema.inputs, schema.outputs))
    ]


def _holds_floats(formal: onnx.defs.OpSchema.FormalParameter) -> bool:
    return any("tensor(float)" in name for name in formal.types)
