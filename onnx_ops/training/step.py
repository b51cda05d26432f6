"""A training step as one ONNX file, or as two: the gradients and the update."""

import json
from dataclasses import asdict

import numpy as np
import onnx
import onnx_ir as ir

from onnx_ops.errors import InputError
from onnx_ops.graph.builder import Tensor, input
from onnx_ops.graph.files.models import ModelLike, load, to_proto
from onnx_ops.graph.shapes.symbols import Shape, Symbol
from onnx_ops.graph.shapes.tensor_info import Array, TensorInfo
from onnx_ops.graph.writing.serialize import build_ir
from onnx_ops.training.arguments import require_number
from onnx_ops.training.losses.named import LossLike
from onnx_ops.training.optim.optimizers import Optimizer
from onnx_ops.training.optim.schedules import Schedule
from onnx_ops.training.optim.update import UpdateConfig, named, update
from onnx_ops.training.training_graph import TrainingGraph, build_training_graph
from onnx_ops.training.weights.parameters import Patterns

METADATA_KEY = "onnx_ops.train_step"
FORMAT_VERSION = 1
PARTS = (None, "gradients", "update")


def train_step(
    model: ModelLike,
    *,
    loss: LossLike,
    optimizer: str | Optimizer = "adamw",
    lr: float = 1e-3,
    clip_norm: float | None = None,
    wrt: Patterns = None,
    of: str | None = None,
    schedule: Schedule | None = None,
    update_batch_norm: bool = False,
    part: str | None = None,
) -> onnx.ModelProto:
    """A model that takes a batch and `state/<key>`, and returns `loss` and `next/<key>`.

    The state defaults to that before the first step, and the input `learning_rate` to `lr`.
    `part` picks one half of the step: "gradients" or "update".
    """
    recipe = UpdateConfig.of(optimizer, clip_norm, schedule)
    problem = build_training_graph(load(model), loss, of, wrt, update_batch_norm)
    return to_proto(step_model(problem, recipe, lr, part))


def step_model(
    problem: TrainingGraph, recipe: UpdateConfig, lr: float, part: str | None = None
) -> ir.Model:
    if part not in PARTS:
        raise InputError(f'`part` must be "gradients" or "update", not {part!r}')
    require_number("lr", lr)
    for name, weight in problem.weights.items():
        weight.data = problem.initial[name]
    state = _initial_state(problem, recipe)
    rate = _with_default("learning_rate", np.array(lr, np.float32))
    if part == "gradients":
        inputs = [*problem.inputs, *problem.weights.values()]
        outputs = problem.reports | problem.measured
    elif part == "update":
        measured = {key: input(key, x.dtype, x.shape) for key, x in problem.measured.items()}  # type: ignore[arg-type]
        scale = _with_default("gradient_scale", np.array(1, np.float32))
        inputs = [*measured.values(), scale, rate, *state.values()]
        outputs = update(recipe, state, measured, problem.momenta, rate, scale)
    else:
        inputs = [*problem.inputs, rate, *state.values()]
        outputs = problem.reports | update(recipe, state, problem.measured, problem.momenta, rate)
    record = {"version": FORMAT_VERSION, "part": part, **asdict(recipe)}
    metadata = {METADATA_KEY: json.dumps(record, default=float)}
    if part != "update":
        metadata = {**problem.model.source.metadata_props, **problem.objective.metadata, **metadata}
    opset, version = problem.model.opset, problem.model.source.ir_version
    return build_ir(inputs, outputs, opset=opset, metadata=metadata, ir_version=version)


def _initial_state(problem: TrainingGraph, recipe: UpdateConfig) -> dict[str, Tensor]:
    state = {"step": _with_default("state/step", np.array(0, np.int64))}
    state |= {f"weight/{name}": weight for name, weight in problem.weights.items()}
    for name, g in named("gradient", problem.measured).items():
        for slot in recipe.optimizer.slots:
            # One zero, which broadcasts. Whole tensors of them would triple the file's size.
            shape = tuple(1 if size == 1 else Symbol() for size in g.shape)
            zero = np.zeros([1] * g.rank, g.dtype)
            state[f"{slot}/{name}"] = _with_default(f"state/{slot}/{name}", zero, shape)
    return state


def _with_default(name: str, value: Array, shape: Shape = ()) -> Tensor:
    return Tensor(TensorInfo(value.dtype, shape), name=name, data=ir.Tensor(value))


def detach_defaults(model: ir.Model) -> dict[str, Array]:
    """Make every input of `model` required, and return the defaults that they had."""
    defaults = {}
    for value in model.graph.inputs:
        if value.const_value is not None:
            defaults[str(value.name)] = value.const_value.numpy()
            del model.graph.initializers[str(value.name)]
            value.const_value = None
    return defaults
