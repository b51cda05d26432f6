"""RNN, GRU and LSTM."""

import numpy as np

from tests.rules.rows import row, stored, values

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
LENGTHS = np.array([4, 2, 0], np.int32)


def layer(kind, given=(), direction="forward", **attrs):
    sides, width = 1 + (direction == "bidirectional"), 2 * GATES[kind]

    def small(*shape, seed=0):
        return values(*shape, low=-0.8, high=0.8, seed=seed)

    optional = {
        "bias": stored(small(sides, 2 * width)),
        "lengths": LENGTHS,
        "h0": small(sides, 3, 2),
        "c0": small(sides, 3, 2, seed=1),
        "peepholes": stored(small(sides, 6)),
    }
    inputs = [value if name in given else None for name, value in optional.items()]
    while inputs and inputs[-1] is None:
        inputs.pop()
    weights = stored(small(sides, width, 3)), stored(small(sides, width, 2))
    outputs = 3 if kind == "LSTM" else 2
    attrs |= {"hidden_size": 2, "direction": direction}
    return row(kind, values(4, 3, 3), *weights, *inputs, outputs=outputs, **attrs)


ALL = ("bias", "lengths", "h0")
ROWS = [
    *(layer(kind) for kind in GATES),
    *(layer(kind, ("bias", "h0"), "reverse") for kind in GATES),
    layer("RNN", ALL, "bidirectional"),
    layer(
        "RNN",
        ALL,
        "bidirectional",
        activations=["Relu", "LeakyRelu"],
        activation_alpha=[0.1, 0.3],
        activation_beta=[0.0, 0.0],
    ),
    layer("RNN", ALL, clip=0.6),
    *(layer("GRU", ALL, "bidirectional", linear_before_reset=flag) for flag in (0, 1)),
    *(layer("GRU", ALL, linear_before_reset=flag, clip=0.7) for flag in (0, 1)),
    layer(
        "GRU",
        ALL,
        activations=["HardSigmoid", "Softsign"],
        activation_alpha=[0.3],
        activation_beta=[0.4],
    ),
    layer("GRU", ALL, activations=["Sigmoid", "LeakyRelu"], activation_alpha=[0.3]),
    layer("GRU", ALL, activations=["HardSigmoid", "Elu"]),
    layer("LSTM", (*ALL, "c0"), "bidirectional"),
    layer("LSTM", (*ALL, "c0", "peepholes"), "bidirectional"),
    layer("LSTM", (*ALL, "c0"), input_forget=1),
    layer("LSTM", (*ALL, "c0", "peepholes"), clip=0.7),
    layer(
        "LSTM",
        ALL,
        activations=["Sigmoid", "ScaledTanh", "Affine"],
        activation_alpha=[0.9, 0.7],
        activation_beta=[1.2, 0.1],
    ),
    layer("LSTM", ALL, activations=["Sigmoid", "Softplus", "Relu"]),
]
