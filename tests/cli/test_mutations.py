"""Damaged models end in a message or a result, never in a traceback."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_ops
from tests.validation.models import network, parse

MUTANTS = int(os.environ.get("ONNX_OPS_MUTANTS", "15"))
ODD_NUMBERS = [-(2**40), -3, -1, 0, 1, 2, 3, 5, 7, 9, 11, 100]

SEEDS = {
    "dense": network,
    "gradient": lambda: onnx_ops.gradient(network(), loss="cross-entropy"),
    "operator": lambda: onnx_ops.export_op("log_softmax", grad=True),
    "windows": lambda: parse(
        """g (float[n, 2, 6, 6] x) => (float[n, m] y) <int64[2] flat = {0, -1}> {
            a = Conv<pads=[1, 1, 1, 1], strides=[1, 1], group=1>(x, w)
            b = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(a)
            c = Transpose<perm=[0, 2, 3, 1]>(b)  d = Reshape(c, flat)  y = Softmax<axis=1>(d)
        }""",
        12,
        w=(2, 2, 3, 3),
    ),
    "control": lambda: parse(
        """g (float[t, 2] x) => (float[2] y) {
            y = Scan<num_scan_inputs=1, body = b (float[2] s, float[2] r) => (float[2] u) {
                u = local.f<slope=0.1>(s, r)
            }>(w, x)
        }
        <domain: "local", opset_import: ["" : 18]>
        f <slope> (a, b) => (c) { d = Mul(a, b)  c = LeakyRelu<alpha: float = @slope>(d) }""",
        w=(2,),
    ),
}


def places(message):
    """Each field of the model, as (message, field)."""
    for field, value in message.ListFields():
        yield message, field
        if field.type == field.TYPE_MESSAGE:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from places(child)


def mutated(model, rng):
    """One byte changed, or one field dropped or given a value from elsewhere."""
    if rng.random() < 0.3:
        data = bytearray(model.SerializeToString())
        data[rng.integers(len(data))] = rng.integers(256)
        return bytes(data)
    fields = list(places(model))
    message, field = fields[rng.integers(len(fields))]
    texts = [v for m, f in fields if isinstance(v := getattr(m, f.name), str)]
    choices = {field.TYPE_STRING: texts, field.TYPE_INT64: ODD_NUMBERS, field.TYPE_INT32: range(30)}
    value, options = getattr(message, field.name), choices.get(field.type)
    if options is None or rng.random() < 0.2:
        message.ClearField(field.name)
    elif isinstance(value, str | int):
        setattr(message, field.name, options[rng.integers(len(options))])
    else:
        value[rng.integers(len(value))] = options[rng.integers(len(options))]
    return model.SerializeToString()


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEDS)
def test_mutants(cli, name):
    original, statuses = SEEDS[name]().SerializeToString(), set()
    for seed in range(MUTANTS):
        model = onnx.load_model_from_string(original)
        Path("mutant.onnx").write_bytes(mutated(model, np.random.default_rng(seed)))
        for command in ("grad -o out.onnx", "validate --gradients --timeout 5"):
            statuses.add(cli(*command.split(), "mutant.onnx").status)
    assert {0, 2} <= statuses <= {0, 1, 2}
