"""The activations that a recurrent node names, with their parameters."""

from dataclasses import dataclass

from onnx_ops.errors import GradientError
from onnx_ops.graph import Node, Tensor, op

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# Each activation's default alpha and beta; `None` where it has no such parameter.
_PARAMETERS: dict[str, tuple[float | None, float | None]] = {
    "Relu": (None, None),
    "Tanh": (None, None),
    "Sigmoid": (None, None),
    "Softsign": (None, None),
    "Softplus": (None, None),
    "LeakyRelu": (0.01, None),
    "ThresholdedRelu": (1.0, None),
    "Elu": (1.0, None),
    "HardSigmoid": (0.2, 0.5),
    "Affine": (1.0, 0.0),
    "ScaledTanh": (1.0, 1.0),
}
_NO_AGREED_DEFAULT = ("ThresholdedRelu", "Affine", "ScaledTanh")


@dataclass(frozen=True)
class Activation:
    name: str
    alpha: float | None
    beta: float | None
    clip: float | None

    def __call__(self, x: Tensor) -> Tensor:
        if self.clip is not None:
            x = op.Clip(x, -self.clip, self.clip)
        if self.alpha is not None and self.beta is not None:
            if self.name == "Affine":
                return self.alpha * x + self.beta
            if self.name == "ScaledTanh":
                return self.alpha * op.Tanh(self.beta * x)
        result: Tensor = getattr(op, self.name)(x, alpha=self.alpha, beta=self.beta)
        return result


def activations(node: Node, direction: int) -> list[Activation]:
    usual = _USUAL[node.op_type]
    names = node.attrs.get("activations") or usual * 2
    spellings = {name.lower(): name for name in _PARAMETERS}
    alphas, betas = (list(node.attr(f"activation_{key}") or []) for key in ("alpha", "beta"))
    found = []
    for index, spelling in enumerate(names):
        if (name := spellings.get(spelling.lower())) is None:
            raise GradientError(f"the activation {spelling!r} is not known")
        alpha, beta = _PARAMETERS[name]
        if name in _NO_AGREED_DEFAULT and not (alphas and (betas or beta is None)):
            raise GradientError(
                f"runtimes disagree on the default parameters of {name}",
                remedy="Set activation_alpha and activation_beta",
            )
        # An activation takes the next value of a list only if it has a use for one.
        alpha = alphas.pop(0) if alpha is not None and alphas else alpha
        beta = betas.pop(0) if beta is not None and betas else beta
        squashes_cell = index % len(usual) == 2
        found.append(Activation(name, alpha, beta, None if squashes_cell else node.attr("clip")))
    return found[direction * len(usual) :][: len(usual)]
