"""Widen a half-precision model to float32, in which it can be differentiated and trained."""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from onnx_ops.graph.files.models import ModelLike, load, to_proto
from onnx_ops.graph.files.stored_data import replace_tensors

_HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "softmax_precision")


def to_float32(model: ModelLike) -> onnx.ModelProto:
    """The model with float32 in place of every float16 and bfloat16 weight, input and output."""
    return to_proto(to_float32_ir(model))


def to_float32_ir(model: ModelLike) -> ir.Model:
    """As `to_float32`, but each weight is converted only when the result is saved."""
    replace_tensors(widened := load(model), _widened)
    for graph in _graphs(widened):
        values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
        if isinstance(graph, ir.Graph):
            values += graph.initializers.values()
        for value in values:
            if value.dtype in _HALF:
                value.type = _widened_type(value.type)
        for node in graph:
            for name, attr in list(node.attributes.items()):
                if not node.domain and name in _TYPE_ATTRIBUTES and attr.value in _HALF:
                    node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
    return widened


def _graphs(model: ir.Model) -> Iterator[ir.Graph | ir.Function]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function
        yield from function.subgraphs()


def _widened_type(half: ir.TypeProtocol | None) -> ir.TypeProtocol:
    if isinstance(half, ir.SequenceType | ir.OptionalType):
        return type(half)(_widened_type(half.elem_type))
    return ir.TensorType(ir.DataType.FLOAT)


def _widened(data: ir.TensorProtocol) -> ir.TensorProtocol:
    if data.dtype not in _HALF:
        return data
    return ir.LazyTensor(
        lambda: ir.Tensor(data.numpy().astype(np.float32)),
        ir.DataType.FLOAT,
        ir.Shape(data.shape.numpy()),
        name=data.name,
    )
