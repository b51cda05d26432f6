"""The second half of a step: clip the gradients, and turn the state into the next one.

The state's keys are `step`, `weight/<name>` and `<slot>/<name>`. The first half of a step
provides `gradient/<name>` and, for BatchNorm statistics that follow the data, `statistic/<name>`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnx_ops.errors import InputError
from onnx_ops.graph.builder import Tensor, op
from onnx_ops.graph.control import cond
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.training.arguments import require_number
from onnx_ops.training.optim.optimizers import Optimizer
from onnx_ops.training.optim.schedules import Schedule

# PyTorch adds this to the norm that it divides by.
_NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class UpdateConfig:
    optimizer: Optimizer
    clip_norm: float | None
    schedule: Schedule

    @staticmethod
    def of(
        optimizer: str | Optimizer, clip: float | None, schedule: Schedule | None
    ) -> "UpdateConfig":
        if clip is not None:
            require_number("clip_norm", clip, positive=True)
        if not isinstance(schedule, Schedule | None):
            raise InputError(f"`schedule` must be a `Schedule`, not {schedule!r}")
        optimizer = optimizer if isinstance(optimizer, Optimizer) else Optimizer(optimizer)
        return UpdateConfig(optimizer, clip, schedule or Schedule())


def named(kind: str, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The entries `<kind>/<name>`, by name."""
    prefix = f"{kind}/"
    return {key.removeprefix(prefix): x for key, x in values.items() if key.startswith(prefix)}


def update(
    recipe: UpdateConfig,
    state: Mapping[str, Tensor],
    measured: Mapping[str, Tensor],
    momenta: Mapping[str, float],
    learning_rate: Tensor,
    scale: Tensor | None = None,
) -> dict[str, Tensor]:
    """`gradient_norm`, `skipped`, and `next/<key>` for each key of `state`.

    `measured` is multiplied by `scale`. Each state input is read only by ancestors of its own
    `next/` output, so a caller may bind the two to one buffer.
    """
    gradients = named("gradient", measured)
    squares = [op.ReduceSumSquare(g, keepdims=0).astype(np.float64) for g in gradients.values()]
    norm = op.Sqrt(op.Sum(*squares))
    factor = None if scale is None else scale.astype(np.float64)
    norm = norm if factor is None else norm * factor
    if recipe.clip_norm is not None:
        clip = op.Min(recipe.clip_norm / (norm + _NORM_EPSILON), 1.0)
        factor = clip if factor is None else factor * clip

    def changed() -> list[Tensor]:
        new = {"step": state["step"] + 1}
        step = new["step"].astype(np.float64)
        rate = learning_rate.astype(np.float64) * recipe.schedule.factor(step - 1)
        rule = recipe.optimizer.rule(rate, step)
        for name, g in gradients.items():
            slots = {slot: state[f"{slot}/{name}"] for slot in recipe.optimizer.slots}
            new[f"weight/{name}"] = rule(state[f"weight/{name}"], _times(g, factor), slots)
            new |= {f"{slot}/{name}": value for slot, value in slots.items()}
        for name, value in named("statistic", measured).items():
            kept = momenta[name] * state[f"weight/{name}"]
            new[f"weight/{name}"] = kept + (1 - momenta[name]) * _times(value, scale)
        return [assume_shape(new[key], like(key).shape) for key in state]

    def unchanged() -> list[Tensor]:
        return [
            x if x.shape == like(key).shape else op.Expand(x, op.Shape(like(key)))
            for key, x in state.items()
        ]

    def like(key: str) -> Tensor:
        """A slot may start as a zero that broadcasts to the shape of its weight."""
        return state[key if key == "step" else f"weight/{key.partition('/')[2]}"]

    # One branch for everything: a Where on each tensor would be one more pass over all of them.
    finite = norm < np.inf
    following = dict(zip(state, cond(finite, changed, unchanged), strict=True))
    reports = {"gradient_norm": norm.astype(np.float32), "skipped": ~finite}
    return reports | {f"next/{key}": value for key, value in following.items()}


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor.astype(x.dtype)
