"""Run exported operators, and read Paddle's recorded cases."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime as ort

import onnx_ops
from onnx_ops.ops.framework.python_op import PYTHON_DOMAIN

VECTORS = Path(__file__).parent / "vectors"
# tests/ops/conftest.py sets these, from --provider and for tests that use the fixture `both_paths`.
SETTINGS = {"provider": "cpu", "native": False}


def run_model(model, feeds):
    return run_session(open_session(model), feeds)


def open_session(model):
    """A plain InferenceSession, but for Python ops, another provider or the native kernels."""
    provider, native = SETTINGS["provider"], SETTINGS["native"]
    if native or provider != "cpu" or any(x.domain == PYTHON_DOMAIN for x in model.opset_import):
        return onnx_ops.session(model, provider, threads=1, native=native)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run_session(session, feeds):
    results = session.run(None, {name: np.asarray(x) for name, x in feeds.items()})
    return dict(zip((x.name for x in session.get_outputs()), results, strict=True))


def run(name, inputs, *, cotangent=None, impl="graph", **attrs):
    """The outputs of the exported operator by name, and with a `cotangent` its gradients too."""
    kinds = tuple((key, np.asarray(x).dtype.name, np.ndim(x)) for key, x in inputs.items())
    operator = onnx_ops.ops.OPERATORS[name]
    settings = tuple(operator.check_attrs(attrs).items())
    session = _session(operator, kinds, cotangent is not None, impl, settings, SETTINGS["native"])
    seed = {} if cotangent is None else {f"{operator.outputs[0].name}_grad": cotangent}
    return run_session(session, inputs | seed)


@cache
def _session(operator, kinds, grad, impl, attrs, native):
    return open_session(_model(operator, kinds, grad, impl, attrs))


@cache
def _model(operator, kinds, grad, impl, attrs):
    # Examples of size 1, so that a size that was baked into the file would show.
    examples = {name: np.zeros([1] * rank, dtype) for name, dtype, rank in kinds}
    return onnx_ops.export_op(operator.name, examples, grad=grad, impl=impl, **dict(attrs))


def assert_close(actual, expected, tolerance=None):
    """Same type and shape, and `|error| / (1 + |value|)` within the type's rounding."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if tolerance is None:
        tolerance = {"float32": 1e-5, "float64": 1e-10}.get(expected.dtype.name, 0)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_all_close(actual, expected, tolerance=None):
    for name, value in expected.items():
        assert_close(actual[name], value, tolerance)


def central_difference(function, arrays, name, direction, step=1e-6):
    """The derivative of the scalar `function(arrays)` as `arrays[name]` moves along `direction`."""
    ahead, behind = (function(arrays | {name: arrays[name] + s * direction}) for s in (step, -step))
    return (ahead - behind) / (2 * step)


@dataclass
class Case:
    name: str
    attrs: dict
    inputs: dict
    outputs: dict
    cotangents: dict
    gradients: dict


@cache
def paddle_cases(operator):
    with np.load(VECTORS / f"{operator}.npz", allow_pickle=False) as file:
        arrays = dict(file)

    def under(prefix):
        return {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}

    return [
        Case(
            name,
            json.loads(str(arrays[f"{name}/attrs"])),
            *(under(f"{name}/{part}/") for part in ("in", "out", "cotangent")),
            {f"{key}_grad": x for key, x in under(f"{name}/grad/").items()},
        )
        for name in sorted({key.split("/")[0] for key in arrays})
    ]
