"""The gradient graph of a model."""

import onnx
import onnx_ir as ir

from onnx_ops.autodiff.gradient import gradient_model
from onnx_ops.graph.files import ModelLike, to_proto
from onnx_ops.graph.importer import import_model
from onnx_ops.training.outputs import find_output
from onnx_ops.training.parameters import Patterns, select


def gradient(model: ModelLike, of: str | None = None, wrt: Patterns = None) -> onnx.ModelProto:
    """The model, with the input `<of>_grad` and an output `<name>_grad` for each of `wrt`."""
    return to_proto(gradient_ir(model, of, wrt))


def gradient_ir(model: ModelLike, of: str | None = None, wrt: Patterns = None) -> ir.Model:
    """As `gradient`, but weights are read only when the result is saved, so any size works."""
    imported = import_model(model)
    of, result = find_output(imported, of)
    return gradient_model(
        imported.inputs,
        {**imported.outputs, of: result},
        of,
        select(imported, wrt, result),
        opset=imported.opset,
        metadata=imported.source.metadata_props,
    )
