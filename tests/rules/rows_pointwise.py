"""Activations, elementary functions and choices."""

import numpy as np

from tests.rules.rows import fixed, row, values

X, WIDE = values(3, 4), values(4, 6, low=-5, high=5)
POSITIVE, UNIT = values(3, 4, low=0.4, high=3), values(3, 4, low=-0.8, high=0.8)

ANYWHERE = """Abs Asinh Atan Celu Cos Cosh Elu Erf Exp HardSigmoid HardSwish LeakyRelu Mish Relu
    Selu Shrink Sigmoid Sin Sinh Softplus Softsign Tanh ThresholdedRelu""".split()

ROWS = [
    *(row(name, WIDE) for name in ANYWHERE),
    *(row(name, POSITIVE) for name in ("Log", "Reciprocal", "Sqrt")),
    *(row(name, UNIT) for name in ("Acos", "Asin", "Atanh", "Tan")),
    row("Acosh", POSITIVE + 1),
    row("Celu", X, alpha=0.7),
    row("Elu", X, alpha=-1.5),
    row("Selu", X, alpha=2.0, gamma=3.0),
    row("LeakyRelu", X, alpha=-0.3),
    row("HardSigmoid", X, alpha=-0.6, beta=0.3),
    row("ThresholdedRelu", X, alpha=-0.7),
    row("Shrink", X, lambd=1.0, bias=0.4),
    row("Gelu", WIDE, opset=20),
    row("Gelu", WIDE, opset=20, approximate="tanh"),
    row("Swish", WIDE, opset=24, alpha=1.7),
    row("PRelu", values(2, 3, 4), values(3, 1)),
    *(
        row("Pow", X, exponent)
        for exponent in (0.0, 1.0, 2.0, 3, [[[2.0]]], 4.0, [1.0, 2.0, 3.0, 0.0])
    ),
    *(row("Pow", POSITIVE, exponent) for exponent in (0.5, -1.5, values(4))),
    row("Pow", values(4, low=0.5), values(3, 1)),
    row("Pow", fixed(np.float32(2)), X),
    row("Pow", X, np.array([2, 3, 1, 0])),
    row("Mod", WIDE, values(6, low=1.1), fmod=1),
    row("Mod", WIDE, values(4, 1), opset=28),
    row("Mean", X, values(4), values(2, 1, 1)),
    row("Max", X),
    row("Max", X, values(4), values(3, 1)),
    row("Min", X, values(2, 1, 4)),
    row("Min", X, 0.5),
    row("Clip", X),
    row("Clip", X, -1.0, 0.9),
    row("Clip", X, np.float32(-1), np.float32(0.9)),
    row("Clip", X, np.float32(0.9), np.float32(-1)),
    row("Clip", X, None, np.float32(0.9)),
    row("Clip", X, np.float32(-1)),
    row("Where", X > 0, values(4), values(2, 3, 1)),
]
