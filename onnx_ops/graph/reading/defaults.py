"""Inputs with a default value: from IR 4 on, an initializer that is also an input."""

from dataclasses import replace

import onnx_ir as ir

from onnx_ops.graph.builder import op
from onnx_ops.graph.control import conflict
from onnx_ops.graph.helpers import guarded
from onnx_ops.graph.nodes import Tensor, constant
from onnx_ops.graph.reading.demands import shaping_values
from onnx_ops.graph.shapes.symbols import unknown
from onnx_ops.graph.shapes.tensor_info import TensorInfo, facts_of_data


def facts_with_default(declared: TensorInfo, default: TensorInfo) -> TensorInfo:
    """What holds of the input whatever is fed. A shape that its default belies says nothing."""
    assert default.shape is not None
    if declared.shape is None or conflict(declared.shape, default.shape):
        return TensorInfo(default.dtype, unknown(len(default.shape)))
    return TensorInfo(default.dtype, declared.shape)


def exporters_shape_constants(graph: ir.Graph) -> set[ir.Value]:
    """The shapes and axes that are inputs only because the exporter listed every initializer.

    The evidence is that all of them are listed, weights included.
    """
    stored = {x: x.const_value for x in graph.initializers.values() if x.const_value is not None}
    has_weights = any(data.dtype.is_floating_point() and data.size > 1 for data in stored.values())
    if not has_weights or not all(value.is_graph_input() for value in stored):
        return set()
    integers = {
        x for x, data in stored.items() if data.dtype.is_integer() and x.shape == data.shape
    }
    return integers and integers & shaping_values(graph)


def held_to_default(given: Tensor) -> Tensor:
    """The input `given`, with its default's value known. A run that feeds another one stops."""
    assert given.data is not None
    if (facts := facts_of_data(given.data)).constant is None:
        return given
    message = f"{given.name} sets a shape of the model, so it must keep its default"
    checked = guarded(given, ~op.Equal(given, constant(facts.constant)), message)
    # The name keeps the check from being folded away.
    checked.facts, checked.name = replace(checked.facts, known=facts.known), f"{given.name}/default"
    return checked
