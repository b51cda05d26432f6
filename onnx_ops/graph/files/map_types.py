"""Map types, which onnx-ir lacks. In an `ir.Model`, an opaque type that spells one stands in."""

from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir

_DOMAIN = "onnx_ops.map"


def hide_maps(model: onnx.ModelProto) -> None:
    """Change `model` so that onnx-ir can read it."""
    for declared in _declared_types(model):
        _hide(declared)


def restore_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` itself, with its real map types again."""
    for declared in _declared_types(model):
        _restore(declared)
    return model


def has_maps(model: onnx.ModelProto) -> bool:
    """Whether it declares a map, real or hidden."""
    leaves = map(_innermost, _declared_types(model))
    return any(x.HasField("map_type") or x.opaque_type.domain == _DOMAIN for x in leaves)


def declare(value: ir.Value, declared: onnx.TypeProto) -> ir.Value:
    """`value` itself, with the `declared` type and shape."""
    if _innermost(declared).HasField("map_type"):
        _hide(declared := onnx.TypeProto.FromString(declared.SerializeToString()))
    value.type = ir.serde.deserialize_type_proto_for_type(declared)
    value.shape = ir.serde.deserialize_type_proto_for_shape(declared)
    return value


def declared_type(value: ir.Value) -> onnx.TypeProto:
    """The reverse of `declare`."""
    _restore(declared := ir.serde.serialize_value(value).type)
    return declared


def _hide(declared: onnx.TypeProto) -> None:
    if (leaf := _innermost(declared)).HasField("map_type"):
        spelling = leaf.SerializeToString().hex()
        leaf.opaque_type.domain, leaf.opaque_type.name = _DOMAIN, spelling


def _restore(declared: onnx.TypeProto) -> None:
    if (leaf := _innermost(declared)).opaque_type.domain == _DOMAIN:
        leaf.ParseFromString(bytes.fromhex(leaf.opaque_type.name))


def _innermost(declared: onnx.TypeProto) -> onnx.TypeProto:
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared


def _declared_types(model: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    owners: list[Any] = [*model.functions, model.graph]
    while owners:
        owner = owners.pop()
        interface = [*owner.input, *owner.output] if isinstance(owner, onnx.GraphProto) else []
        yield from (value.type for value in [*interface, *owner.value_info])
        owners += [attr.g for node in owner.node for attr in node.attribute if attr.HasField("g")]
