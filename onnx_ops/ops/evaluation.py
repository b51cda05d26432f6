"""Evaluate an operator's node in a file by its NumPy reference."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnx_ops.graph.facts import Array
from onnx_ops.graph.schemas import python_value
from onnx_ops.ops.definition import OPERATORS, find_operator
from onnx_ops.ops.differentiation import DOMAIN


def has_reference(node: onnx.NodeProto) -> bool:
    return node.domain == DOMAIN and node.op_type in OPERATORS


def evaluate_node(node: onnx.NodeProto, inputs: Sequence[Array | None]) -> list[Array]:
    """One array for each of the node's outputs, in the type of its inputs."""
    operator = find_operator(node.op_type)
    attrs = {a.name: python_value(ir.serde.deserialize_attribute(a)) for a in node.attribute}
    arrays = {slot.name: x for slot, x in zip(operator.inputs, inputs, strict=False)}
    return list(operator.reference(arrays, **attrs).values())[: len(node.output)]
