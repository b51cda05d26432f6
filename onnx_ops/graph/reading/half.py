"""Read a float16 or bfloat16 model as float32, and give derived files its own interface back."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_ops.graph.files.checks import every_node
from onnx_ops.graph.files.models import ModelLike, load
from onnx_ops.graph.files.precision import HALF, widen
from onnx_ops.graph.files.stored_data import stored_tensors
from onnx_ops.graph.reading.imported import Imported
from onnx_ops.graph.reading.importer import import_loaded


def is_half(model: ir.Model) -> bool:
    """Whether it stores or takes half-precision tensors. A mere Cast to one is meant to round."""
    types = {x.dtype for x in model.graph.inputs} | {x.dtype for x in stored_tensors(model)}
    return not types.isdisjoint(HALF) and all(
        node.op_type != "BitCast" for node in every_node(model)
    )


def import_widened(source: ir.Model, prefix: str = "") -> Imported:
    """As `import_loaded`, but with float32 for half precision, in which gradients underflow."""
    if not is_half(source):
        return import_loaded(source, prefix)
    imported = import_loaded(widen(source.clone()), prefix)
    return replace(imported, half_types=_interface_types(source, prefix))


def read_widened(model: ModelLike, prefix: str = "") -> Imported:
    """As `import_widened`, for a model that is not loaded yet."""
    return import_widened(load(model), prefix)


def _interface_types(source: ir.Model, prefix: str) -> dict[str, ir.DataType]:
    """The type of each input and output of `source` that has half precision."""
    values = (*source.graph.inputs, *source.graph.outputs)
    return {
        f"{prefix}{x.name}": x.type.dtype
        for x in values
        if isinstance(x.type, ir.TensorType) and x.type.dtype in HALF and x.const_value is None
    }


def with_interface(model: ir.Model, types: Mapping[str, ir.DataType]) -> ir.Model:
    """`model` itself, with casts so that its inputs and outputs of these names have `types`."""
    graph = model.graph
    for index, wide in enumerate(list(graph.inputs)):
        if wide.name in types:
            graph.inputs[index] = narrow = _narrow(wide, types[str(wide.name)])
            graph.outputs[:] = [narrow if x is wide else x for x in graph.outputs]
            cast = ir.node(
                "Cast", [narrow], {"to": ir.DataType.FLOAT}, outputs=[wide], name=wide.name
            )
            graph.insert_before(graph[0], cast)
    for index, wide in enumerate(list(graph.outputs)):
        if wide.name in types and wide.dtype != (kind := types[str(wide.name)]):
            graph.outputs[index] = narrow = _narrow(wide, kind)
            graph.append(ir.node("Cast", [wide], {"to": kind}, outputs=[narrow], name=wide.name))
    return model


def _narrow(wide: ir.Value, kind: ir.DataType) -> ir.Value:
    """A value that takes over the name of `wide`."""
    name, wide.name = wide.name, f"{wide.name}/float32"
    return ir.Value(name=name, type=ir.TensorType(kind), shape=wide.shape)
