"""The gradient graph of a model."""

import onnx
import onnx_ir as ir

from onnx_ops.autodiff.gradient import gradient_model
from onnx_ops.graph.files.models import ModelLike, to_proto
from onnx_ops.graph.reading.importer import import_model
from onnx_ops.training.losses.named import LossLike, Objective, attach_loss
from onnx_ops.training.losses.outputs import find_output
from onnx_ops.training.weights.parameters import Patterns, select


def gradient(
    model: ModelLike, of: str | None = None, wrt: Patterns = None, *, loss: LossLike | None = None
) -> onnx.ModelProto:
    """The model, with the input `<of>_grad` and an output `<name>_grad` for each of `wrt`.

    With `loss`, it takes that loss's inputs instead of `<of>_grad`, and also returns `loss`.
    """
    return to_proto(gradient_ir(model, of, wrt, loss=loss))


def gradient_ir(
    model: ModelLike, of: str | None = None, wrt: Patterns = None, *, loss: LossLike | None = None
) -> ir.Model:
    """As `gradient`, but weights are read only when the result is saved, so any size works."""
    imported = import_model(model)
    if loss is None:
        of, output = find_output(imported, of)
        objective = Objective(output)
    else:
        of, objective = "loss", attach_loss(imported, loss, of)
    return gradient_model(
        [*imported.inputs, *objective.inputs],
        {**imported.outputs, of: objective.value},
        of,
        select(imported, wrt, objective.value),
        is_loss=loss is not None,
        opset=imported.opset,
        ir_version=imported.source.ir_version,
        metadata={**imported.source.metadata_props, **objective.metadata},
    )
