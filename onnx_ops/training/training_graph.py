"""The first half of a step: a model whose weights are inputs, its loss and its gradients."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_ops.autodiff.gradient import gradients
from onnx_ops.autodiff.rewrite.apply import rewrite_for_gradient
from onnx_ops.errors import InputError
from onnx_ops.graph.builder import Tensor, all_outputs, op
from onnx_ops.graph.helpers import as_float
from onnx_ops.graph.nodes import Node, ancestors
from onnx_ops.graph.reading.importer import Imported, import_model
from onnx_ops.graph.shapes.tensor_info import TensorInfo
from onnx_ops.training.losses.named import LossLike, Objective, attach_loss
from onnx_ops.training.weights.parameters import Patterns, select
from onnx_ops.training.weights.uses import upstream


@dataclass
class TrainingGraph:
    """`weights` has an input for each tensor that changes, and `initial` its value in the file.

    The keys of `momenta` are the BatchNorm statistics among them.
    """

    model: Imported
    objective: Objective
    weights: dict[str, Tensor]
    initial: dict[str, ir.TensorProtocol]
    momenta: dict[str, float] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Tensor]:
        """The inputs that a batch provides."""
        return [*self.model.inputs, *self.objective.inputs]

    @property
    def reports(self) -> dict[str, Tensor]:
        return {"loss": self.objective.value, **self.objective.reports}

    @cached_property
    def measured(self) -> dict[str, Tensor]:
        """What the update needs from a batch."""
        trained = {name: x for name, x in self.weights.items() if name not in self.momenta}
        rewrite_for_gradient(
            [*self.reports.values(), *self.statistics.values()], list(trained.values())
        )
        found = gradients(self.objective.value, list(trained.values()))
        return {f"gradient/{name}": g for name, g in zip(trained, found, strict=True)} | {
            f"statistic/{name}": value for name, value in self.statistics.items()
        }


def build_training_graph(
    source: ir.Model, loss: LossLike, of: str | None, wrt: Patterns, update_batch_norm: bool
) -> TrainingGraph:
    """The problem of training `wrt`. Other weights stay constants, which run faster."""
    fixed = import_model(source)
    value = attach_loss(fixed, loss, of).value
    reached = upstream([value])
    chosen = select(fixed, wrt, value, stored_only=True)
    initial = {name: x.data for name, x in chosen.items() if x in reached and x.data is not None}
    if not initial:
        raise InputError("the loss does not depend on any of the chosen weights")
    if narrow := [name for name, data in initial.items() if data.dtype.itemsize < 4]:
        raise InputError(
            f"{narrow[0]!r} is {initial[narrow[0]].dtype.numpy()}, where small updates are lost",
            remedy="Convert the model first, with `onnx-ops to-float32`",
        )
    problem = _with_inputs_for(initial, source, loss, of)
    if update_batch_norm:
        _use_batch_statistics(problem)
    return problem


def pose_for_evaluation(
    source: ir.Model, loss: LossLike, of: str | None, names: list[str]
) -> TrainingGraph:
    """The model as the file runs it, with inputs in place of the stored tensors `names`."""
    fixed = import_model(source).tensors
    initial = {name: data for name in names if (data := fixed[name].data) is not None}
    return _with_inputs_for(initial, source, loss, of)


def _with_inputs_for(
    initial: dict[str, ir.TensorProtocol], source: ir.Model, loss: LossLike, of: str | None
) -> TrainingGraph:
    bound = _as_inputs(initial)
    model = import_model(source, bound)
    return TrainingGraph(model, attach_loss(model, loss, of), bound, initial)


def _as_inputs(values: dict[str, ir.TensorProtocol]) -> dict[str, Tensor]:
    return {
        name: Tensor(
            TensorInfo(x.dtype.numpy(), tuple(x.shape.numpy())), name=f"state/weight/{name}"
        )
        for name, x in values.items()
    }


def _use_batch_statistics(problem: TrainingGraph) -> None:
    nodes = [n for n in ancestors([problem.objective.value]) if n.op_type == "BatchNormalization"]
    if not nodes:
        raise InputError(
            "the model has no BatchNormalization node to update",
            remedy="Its exporter may have folded them into convolutions",
        )
    for node in nodes:
        for stored, value in zip(node.operands[3:], _batch_moments(node), strict=True):
            name = str(stored.name)
            if stored.data is None or name in problem.weights:
                cause = "its statistics are computed, trained or shared, so they cannot be updated"
                raise InputError(cause, node=str(node))
            problem.initial[name] = stored.data
            problem.weights |= _as_inputs({name: stored.data})
            problem.momenta[name] = node.attr("momentum")
            problem.statistics[name] = value
        # onnxruntime writes the running statistics over the node's inputs. With a momentum of 1
        # they stay as they are, and the update alone moves them.
        node.attrs |= {"training_mode": 1, "momentum": 1.0}
        all_outputs(node, 3)
        for output in node.outputs[1:]:
            output.name = output.name or None


def _batch_moments(node: Node) -> tuple[Tensor, Tensor]:
    """Each channel's mean and unbiased variance."""
    x = node.input
    axes = [0, *range(2, x.rank)]
    mean = x.mean(axes, keepdims=True)
    count = as_float(op.Size(x) // x.size(1), x)
    variance = op.ReduceSumSquare(x - mean, axes, keepdims=0) / op.Max(
        count - 1, np.ones((), x.dtype)
    )
    return mean.squeeze(*axes), variance
