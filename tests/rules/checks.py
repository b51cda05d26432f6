"""Hold a row's gradients against finite differences."""

import re
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph, RuntimeException
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import onnx_ops
from tests.rules.differences import cotangent_for, mismatches, runner

# How onnxruntime refuses float64: it has no kernel, the schema or the operator's function body
# does not allow the type, or the kernel says so as it runs.
NO_FLOAT64 = re.compile(
    r"NOT_IMPLEMENTED : Could not find an implementation for"
    r"|Type Error: Type 'tensor\(double\)' of input parameter .* is invalid"
    r"|Type Error: Type parameter .* bound to different types .tensor.double. and tensor.float"
    r"|(GRU|LSTM) operator does not support double yet"
)
# These spell float32 out in their own graphs.
FLOAT32_ROWS = {"Loop-appending", "Loop-handed_on", "Scan-8", "SequenceMap"}


def float_outputs(results):
    return {name: y for name, y in results.items() if getattr(y, "dtype", None) == np.float32}


def gradients_of(row, of="y0", cotangent=None, dynamic=False):
    """The gradient for each of the row's float operands, by name. The cotangent defaults to 1."""
    model, feeds = row.model(dynamic), row.feeds()
    expected = runner(model)(feeds)[of]
    given = np.ones_like(expected) if cotangent is None else cotangent
    results = runner(onnx_ops.gradient(model, of, row.wrt))(feeds | {f"{of}_grad": given})
    np.testing.assert_allclose(results[of], expected, rtol=1e-4, atol=1e-5)
    return {name: results[f"{name}_grad"] for name in row.wrt}


def assert_right(run, feeds, of, cotangent, claims, **options):
    """`claims` are the gradients of `run`'s output `of`, by the name of an input in `feeds`."""
    for name, claimed in claims.items():

        def function(x, name=name):
            return run(feeds | {name: x})[of]

        wrong = mismatches(function, feeds[name], cotangent, claimed, **options)
        assert not wrong, f"d {of} / d {name}: {dict(list(wrong.items())[:4])}"


def weights_as_inputs(row):
    return row.with_operands(lambda x: replace(x, kind="sized") if x.kind == "stored" else x)


def check_first_derivatives(row):
    """Each float output: with static axes, with dynamic ones, and in float64."""
    exposed = weights_as_inputs(row)
    run, feeds = runner(exposed.model()), exposed.feeds()
    outputs = float_outputs(run(feeds))
    assert outputs and row.wrt, "the row has nothing to differentiate"
    double = _in_float64(row)
    for of, y in outputs.items():
        cotangent = cotangent_for(y)
        static = gradients_of(row, of, cotangent)
        assert_right(run, feeds, of, cotangent, static, most=64)
        if row.dynamic:
            _assert_same(gradients_of(row, of, cotangent, dynamic=True), static)
        if double is not None:
            _assert_same(gradients_of(double, of, cotangent.astype(np.float64)), static)


def check_on(provider, row):
    """The outputs, and the first one's gradients, equal the CPU's."""
    feeds = row.feeds()
    outputs = float_outputs(runner(row.model())(feeds))
    forward = onnx_ops.session(row.model(), provider, threads=1).run(list(outputs), feeds)
    for found, (name, expected) in zip(forward, outputs.items(), strict=True):
        np.testing.assert_allclose(found, expected, 1e-3, 1e-4, err_msg=name, strict=True)
    of, y = next(iter(outputs.items()))
    feeds[f"{of}_grad"] = cotangent_for(y)
    session = onnx_ops.session(onnx_ops.gradient(row.model(), of, row.wrt), provider, threads=1)
    found = session.run([f"{name}_grad" for name in row.wrt], feeds)
    expected = gradients_of(row, of, feeds[f"{of}_grad"])
    _assert_same(dict(zip(row.wrt, found, strict=True)), expected, tolerance=1e-3)


def _in_float64(row):
    """The row in float64, if onnxruntime runs that. It must then run the gradient too."""

    def widened(x):
        return replace(x, array=x.array.astype(np.float64)) if x.array.dtype == np.float32 else x

    double = row.with_operands(widened)
    if row.name in FLOAT32_ROWS:
        return None
    try:
        results = runner(double.model())(double.feeds())
    except (Fail, InvalidGraph, NoKernel, RuntimeException) as error:
        if not NO_FLOAT64.search(str(error)):
            raise
        return None
    return None if float_outputs(results) else double


def _assert_same(found, expected, tolerance=1e-4):
    for name, value in expected.items():
        scale = max(np.abs(value).max(initial=0), 1e-2)
        assert found[name].shape == value.shape
        np.testing.assert_allclose(found[name], value, rtol=0, atol=tolerance * scale, err_msg=name)


def check_second_derivatives(row):
    """Differentiate all of the first output's gradients, by the inputs and by the cotangent."""
    row = weights_as_inputs(row)
    feeds = row.feeds()
    of, y = next(iter(float_outputs(runner(row.model())(feeds)).items()))
    model = onnx_ops.gradient(row.model(), of, row.wrt)
    _join_outputs(model, [f"{name}_grad" for name in row.wrt], "joined")
    feeds[f"{of}_grad"] = cotangent_for(y)
    run, wrt = runner(model), [*row.wrt, f"{of}_grad"]
    cotangent = cotangent_for(run(feeds)["joined"])[::-1].copy()
    results = runner(onnx_ops.gradient(model, "joined", wrt))(feeds | {"joined_grad": cotangent})
    claims = {name: results[f"{name}_grad"] for name in wrt}
    assert_right(run, feeds, "joined", cotangent, claims, most=12)


def _join_outputs(model, names, joined):
    """Replace the model's outputs with one that holds those in `names`, end to end."""
    body = model.graph
    body.initializer.append(numpy_helper.from_array(np.array([-1]), "any_length"))
    body.node.extend(helper.make_node("Reshape", [n, "any_length"], [f"{n}_flat"]) for n in names)
    body.node.append(helper.make_node("Concat", [f"{n}_flat" for n in names], [joined], axis=0))
    del body.output[:]
    body.output.append(helper.make_tensor_value_info(joined, onnx.TensorProto.FLOAT, [None]))
