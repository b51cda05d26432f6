"""Widen a half-precision model to float32, in which it can be differentiated and trained."""

import warnings
from collections.abc import Collection, Iterator

import numpy as np
import onnx
import onnx_ir as ir

from onnx_ops.graph.files.models import ModelLike, describe, load, to_proto
from onnx_ops.graph.files.stored_data import replace_tensors, stored_tensors

HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "softmax_precision")


class WidenedTensor(ir.LazyTensor):
    """The values of the half-precision tensor `narrow` in float32, converted when they are read."""

    def __init__(self, narrow: ir.TensorProtocol) -> None:
        super().__init__(
            lambda: ir.Tensor(narrow.numpy().astype(np.float32)),
            ir.DataType.FLOAT,
            ir.Shape(narrow.shape.numpy()),
            name=narrow.name,
        )
        self.narrow = narrow


def as_in_file(data: ir.TensorProtocol) -> ir.TensorProtocol:
    """`data` in the type that its file has."""
    return data.narrow if isinstance(data, WidenedTensor) else data


def to_float32(model: ModelLike) -> onnx.ModelProto:
    """The model with float32 in place of every float16 and bfloat16 weight, input and output.

    It warns if there is none.
    """
    return to_proto(to_float32_ir(model))


def to_float32_ir(model: ModelLike) -> ir.Model:
    """As `to_float32`, but each weight is converted only when the result is saved."""
    if not has_type(loaded := load(model), HALF):
        cause = f"{describe(model)} has no float16 or bfloat16, so there is nothing to convert"
        warnings.warn(cause, stacklevel=3)
    return widen(loaded)


def widen(model: ir.Model, types: Collection[ir.DataType] = HALF) -> ir.Model:
    """`model` itself, changed to float32 wherever it has one of `types`."""
    replace_tensors(model, lambda data: WidenedTensor(data) if data.dtype in types else data)
    for graph in _graphs(model):
        for value in _values(graph):
            if value.dtype in types:
                value.type = _widened_type(value.type)
        for node in graph:
            for name in _attributes_naming(node, types):
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
    return model


def has_type(model: ir.Model, types: Collection[ir.DataType]) -> bool:
    """Whether the model stores, declares or casts to one of `types`."""
    return any(data.dtype in types for data in stored_tensors(model)) or any(
        any(value.dtype in types for value in _values(graph))
        or any(_attributes_naming(node, types) for node in graph)
        for graph in _graphs(model)
    )


def _attributes_naming(node: ir.Node, types: Collection[ir.DataType]) -> list[str]:
    named = (name for name in _TYPE_ATTRIBUTES if not node.domain and name in node.attributes)
    return [name for name in named if node.attributes[name].value in types]


def _values(graph: ir.Graph | ir.Function) -> list[ir.Value]:
    stored = graph.initializers.values() if isinstance(graph, ir.Graph) else ()
    return [*graph.inputs, *stored, *(value for node in graph for value in node.outputs)]


def _graphs(model: ir.Model) -> Iterator[ir.Graph | ir.Function]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function
        yield from function.subgraphs()


def _widened_type(half: ir.TypeProtocol | None) -> ir.TypeProtocol:
    if isinstance(half, ir.SequenceType | ir.OptionalType):
        return type(half)(_widened_type(half.elem_type))
    return ir.TensorType(ir.DataType.FLOAT)
