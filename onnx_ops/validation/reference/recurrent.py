"""RNN, GRU and LSTM, with every attribute and with `sequence_lens`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from onnx_ops.validation.reference.dense import sigmoid
from onnx_ops.validation.reference.kernels import Call, kernel

Activation = Callable[[Any], Any]

# Name: the function, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "affine": (lambda a, b, x: a * x + b, (1, 0)),
    "elu": (lambda a, x: np.where(x > 0, x, a * np.expm1(x)), (1,)),
    "hardsigmoid": (lambda a, b, x: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda a, x: np.where(x > 0, x, a * x), (0.01,)),
    "relu": (lambda x: np.maximum(x, 0), ()),
    "scaledtanh": (lambda a, b, x: a * np.tanh(b * x), (1, 1)),
    "sigmoid": (sigmoid, ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "tanh": (np.tanh, ()),
    "thresholdedrelu": (lambda a, x: np.where(x > a, x, 0), (1,)),
}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _activations(call: Call) -> list[Activation]:
    given = [iter(call.attrs.get(f"activation_{name}") or ()) for name in ("alpha", "beta")]
    found: list[Activation] = []
    for name in call.attrs.get("activations") or _DEFAULTS[call.op_type] * 2:
        function, defaults = _ACTIVATIONS[name.lower()]
        found.append(partial(function, *map(next, given, defaults)))
    return found


def _cell(
    call: Call, acts: list[Activation], x: Any, r: Any, bias: Any, peephole: Any, h: Any, c: Any
) -> tuple[Any, Any]:
    """The next hidden and cell state. `x` is projected and holds the input's bias."""
    limit = call.attrs.get("clip") or np.inf

    def gate(index: int, z: Any) -> Any:
        return acts[index](np.clip(z, -limit, limit))

    recurrent, size = h @ r.T + bias, h.shape[1]
    if call.op_type == "RNN":
        return gate(0, x + recurrent), c
    if call.op_type == "GRU":
        update, reset = np.split(gate(0, (x + recurrent)[:, : 2 * size]), 2, axis=1)
        if call.attrs.get("linear_before_reset"):
            memory = reset * recurrent[:, 2 * size :]
        else:
            memory = (reset * h) @ r[2 * size :].T + bias[2 * size :]
        return (1 - update) * gate(1, x[:, 2 * size :] + memory) + update * h, c
    z_in, z_out, z_forget, z_cell = np.split(x + recurrent, 4, axis=1)
    p_in, p_out, p_forget = np.split(peephole, 3)
    admit = gate(0, z_in + p_in * c)
    keep = 1 - admit if call.attrs["input_forget"] else gate(0, z_forget + p_forget * c)
    c = keep * c + admit * gate(1, z_cell)
    return gate(0, z_out + p_out * c) * acts[2](c), c


@kernel("RNN", "GRU", "LSTM")
def recurrent_layer(call: Call, x: Any, w: Any, r: Any, *optional: Any) -> Any:
    bias, lengths, h0, c0, peephole = (*optional, *[None] * 5)[:5]
    if batch_first := call.attrs.get("layout"):
        x, h0, c0 = (None if t is None else t.swapaxes(0, 1) for t in (x, h0, c0))
    (steps, batch, _), (directions, gates, size) = x.shape, r.shape
    zeros = partial(np.zeros, dtype=x.dtype)
    bias = zeros((directions, 2 * gates)) if bias is None else bias
    peephole = zeros((directions, 3 * size)) if peephole is None else peephole
    lengths = np.full((batch, 1), steps) if lengths is None else lengths[:, None]
    h, c = (zeros((directions, batch, size)) + (0 if t is None else t) for t in (h0, c0))
    y, activations = zeros((steps, directions, batch, size)), _activations(call)
    for d in range(directions):
        acts, projected = activations[d * len(_DEFAULTS[call.op_type]) :], x @ w[d].T
        for t in range(steps)[:: -1 if d or call.attrs["direction"] == "reverse" else 1]:
            row = projected[t] + bias[d, :gates]
            new_h, new_c = _cell(call, acts, row, r[d], bias[d, gates:], peephole[d], h[d], c[d])
            live = t < lengths
            y[t, d] = np.where(live, new_h, 0)
            h[d], c[d] = np.where(live, new_h, h[d]), np.where(live, new_c, c[d])
    # ONNX does not say what an empty sequence gives. onnxruntime gives zeros.
    h, c = np.where(lengths > 0, h, 0), np.where(lengths > 0, c, 0)
    return (
        (y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)) if batch_first else (y, h, c)
    )
