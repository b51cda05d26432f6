"""Restate a node that has no rule of its own in operators that do."""

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

from onnx_ops.autodiff.registry import find_lowering
from onnx_ops.graph.control import as_list
from onnx_ops.graph.nodes import Node, Tensor
from onnx_ops.graph.reading import fused
from onnx_ops.graph.reading.importer import import_function
from onnx_ops.graph.schemas import attribute_defaults, onnx_attribute
from onnx_ops.graph.substitute import inline


def expansion(node: Node) -> Callable[[Node], list[Tensor]] | None:
    """What makes the node's outputs from simpler operators, in the registry's order."""
    if (lower := find_lowering(node)) is not None:
        return lambda copy: as_list(lower(copy))
    if fused.is_fused(node):
        return lambda copy: fused.restate(copy, len(node.outputs))
    if (body := node.function) is not None:
        return lambda copy: inline(body, copy.inputs)
    schema: Any = node.schema  # its function bodies are missing from onnx's type stubs
    if schema is not None and (schema.has_function or schema.has_context_dependent_function):
        return _schema_body
    return None


def _schema_body(node: Node) -> list[Tensor]:
    schema: Any = node.schema
    values = attribute_defaults(schema) | node.attrs
    attrs = {name: onnx_attribute(name, value, schema) for name, value in values.items()}
    if schema.has_function:
        version = _nearest(schema.function_opset_versions, node.opset)
        body = schema.get_function_with_opset_version(version)
    else:
        version = _nearest(schema.context_dependent_function_opset_versions, node.opset)
        call = onnx.helper.make_node(
            node.op_type,
            ["" if x is None else f"input_{i}" for i, x in enumerate(node.inputs)],
            [f"output_{i}" for i in range(len(node.outputs))],
        )
        call.attribute.extend(ir.serde.serialize_attribute(attr) for attr in attrs.values())
        types = [onnx.TypeProto() if x is None else x.facts.type_proto() for x in node.inputs]
        body = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), [proto.SerializeToString() for proto in types]
        )
    function = onnx.FunctionProto.FromString(body)
    del function.output[len(node.outputs) :]  # the body does not compute those
    return import_function(function, node.inputs, attrs)


def _nearest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
