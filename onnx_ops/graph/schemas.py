"""ONNX's operator schemas, and attributes as plain Python values."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnx_ops.errors import GraphError, suggest

BASE_OPSET = 18
IR_VERSION = 10
# That of the functions which gradient rules make for native kernels to replace.
FUSED_DOMAIN = "onnx_ops.fused"
MICROSOFT = "com.microsoft"
RANDOM_OPS = frozenset(
    (
        "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform "
        "RandomUniformLike"
    ).split()
)
# Their result is their first input: in another shape, in another order or type, or parts of it.
VIEWS = frozenset("Identity Reshape Flatten Squeeze Unsqueeze".split())
ONE_TO_ONE = VIEWS | {"Transpose", "Cast"}
REARRANGING = ONE_TO_ONE | {"CastLike", "Expand", "Tile", "Slice"}


@cache
def find_schema(op_type: str, opset: int, domain: str = "") -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


@cache
def first_opset(op_type: str) -> int:
    """The oldest opset, from ours on, that has this standard operator."""
    for opset in range(BASE_OPSET, onnx.defs.onnx_opset_version() + 1):
        schema = find_schema(op_type, opset)
        if schema is not None and not schema.deprecated:
            return opset
    names = (schema.name for schema in onnx.defs.get_all_schemas() if not schema.deprecated)
    raise GraphError(f"ONNX has no operator {op_type!r}", remedy=suggest(op_type, names))


@cache
def attribute_types(schema: OpSchema) -> dict[str, ir.AttributeType]:
    specs: dict[str, Any] = schema.attributes
    return {name: ir.AttributeType(int(spec.type)) for name, spec in specs.items()}


@cache
def attribute_defaults(schema: OpSchema) -> dict[str, Any]:
    return {
        name: python_value(ir.serde.deserialize_attribute(spec.default_value))
        for name, spec in schema.attributes.items()
        if spec.default_value.type
    }


@cache
def input_type_names(schema: OpSchema) -> list[str]:
    return [formal.type_str for formal in schema.inputs]


def python_value(attr: ir.Attr) -> Any:
    """A number, a string, a list of them or an array. Rarer kinds stay as they are."""
    kinds = ir.AttributeType
    if attr.type in (kinds.INT, kinds.FLOAT, kinds.STRING):
        return attr.value
    if attr.type in (kinds.INTS, kinds.FLOATS, kinds.STRINGS) and len(attr.value):
        return list(attr.value)
    if attr.type == kinds.INTS:
        return []
    if attr.type == kinds.TENSOR:
        return attr.value.numpy()
    return attr


def spelling(value: object) -> Hashable:
    """A key that two attribute values share only if they are equal."""
    if isinstance(value, np.ndarray):
        return (
            value.dtype,
            value.shape,
            value.tobytes() if value.dtype != object else repr(value.tolist()),
        )
    return repr(value)


def onnx_attribute(name: str, value: Any, schema: OpSchema | None) -> ir.Attr:
    """The reverse of `python_value`."""
    if isinstance(value, ir.Attr):
        return ir.Attr(name, value.type, value.value)
    kind = None
    if schema is not None:
        kinds = attribute_types(schema)
        if name not in kinds:
            raise GraphError(f"there is no attribute {name!r}", remedy=suggest(name, kinds))
        kind = kinds[name]
    if isinstance(value, np.ndarray):
        value = ir.tensor(value) if kind in (None, ir.AttributeType.TENSOR) else value.tolist()
    elif isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, tuple | range):
        value = list(value)
    if isinstance(value, list) and not value and kind is None:
        kind = ir.AttributeType.INTS
    if kind == ir.AttributeType.INT and not isinstance(value, int):
        raise GraphError(f"the attribute {name!r} must be an integer, not {value!r}")
    return ir.convenience.convert_attribute(name, value, kind)
