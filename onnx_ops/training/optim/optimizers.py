"""Optimisers, as chains of small pieces. They follow PyTorch's formulas.

Every node on a weight is a pass over memory, so scalar factors are multiplied together first.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from onnx_ops.errors import InputError, suggest
from onnx_ops.graph.builder import Tensor, op
from onnx_ops.training.arguments import require_number

NAMES = ("sgd", "adam", "adamw")

Slots = dict[str, Tensor]
# One weight, its gradient and its slots -> its new value. The slots are replaced in the dict.
Rule = Callable[[Tensor, Tensor, Slots], Tensor]


@dataclass(frozen=True)
class Piece:
    """`apply` turns a direction into the next one, which is still to be multiplied by `gain`."""

    apply: Rule
    gain: Tensor | float = 1.0


@dataclass(frozen=True)
class Optimizer:
    """An optimiser with its options. `weight_decay` defaults to 0.01 for adamw, else to 0."""

    name: str = "adamw"
    weight_decay: float | None = field(default=None, kw_only=True)
    momentum: float = field(default=0.9, kw_only=True)
    betas: tuple[float, float] = field(default=(0.9, 0.999), kw_only=True)
    eps: float = field(default=1e-8, kw_only=True)

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            remedy = suggest(str(self.name), NAMES) or f"Use one of {', '.join(NAMES)}"
            raise InputError(f"there is no optimizer {self.name!r}", remedy=remedy)
        for option in ("betas", "eps") if self.name == "sgd" else ("momentum",):
            if getattr(self, option) != getattr(Optimizer, option):
                raise InputError(f"the optimizer {self.name!r} has no option `{option}`")
        require_number("weight_decay", self.weight_decay or 0)
        require_number("momentum", self.momentum, below=1)
        require_number("eps", self.eps, positive=True)
        if len(self.betas) != 2:
            raise InputError(f"`betas` must be two numbers, not {self.betas!r}")
        for beta in self.betas:
            require_number("betas", beta, below=1)

    @property
    def slots(self) -> tuple[str, ...]:
        """What it stores for each weight. All start at zero."""
        return ("m", "v") if self.name != "sgd" else ("m",) if self.momentum else ()

    def rule(self, rate: Tensor, step: Tensor) -> Rule:
        """The update for step number `step`, counted from 1. Both arguments are float64."""
        decoupled = self.name == "adamw"
        decay = (0.01 if decoupled else 0.0) if self.weight_decay is None else self.weight_decay
        pieces = [_l2_penalty(decay)] if decay and not decoupled else []
        if self.name != "sgd":
            pieces.append(_adam(*self.betas, self.eps, step))
        elif self.momentum:
            pieces.append(_momentum(self.momentum))
        return _descend(pieces, rate, 1 - rate * decay if decay and decoupled else None)


def _l2_penalty(decay: float) -> Piece:
    return Piece(lambda weight, g, slots: g + decay * weight)


def _momentum(momentum: float) -> Piece:
    def apply(weight: Tensor, g: Tensor, slots: Slots) -> Tensor:
        slots["m"] = momentum * slots["m"] + g
        return slots["m"]

    return Piece(apply)


def _adam(beta1: float, beta2: float, eps: float, step: Tensor) -> Piece:
    """`m` and `v` are decayed sums. The factors that make them means go to `eps` and the gain."""
    to_mean = (1 - beta1) / (1 - beta1**step)
    to_deviation = op.Sqrt((1 - beta2) / (1 - beta2**step))
    floor = eps / to_deviation

    def apply(weight: Tensor, g: Tensor, slots: Slots) -> Tensor:
        slots["m"] = beta1 * slots["m"] + g
        slots["v"] = beta2 * slots["v"] + g * g
        return slots["m"] / (op.Sqrt(slots["v"]) + floor.astype(g.dtype))

    return Piece(apply, to_mean / to_deviation)


def _descend(pieces: list[Piece], rate: Tensor, shrink: Tensor | None) -> Rule:
    for piece in pieces:
        rate = rate * piece.gain

    def apply(weight: Tensor, direction: Tensor, slots: Slots) -> Tensor:
        for piece in pieces:
            direction = piece.apply(weight, direction, slots)
        change = direction * rate.astype(weight.dtype)
        return (weight if shrink is None else weight * shrink.astype(weight.dtype)) - change

    return apply
