"""Cotangents on secondary outputs, and second derivatives: right, or refused by name."""

import numpy as np
import pytest

import onnx_ops
from onnx_ops import GradientError, export_op, graph, ops
from tests.ops.helpers import central_difference, open_session, run_model, run_session

pytestmark = pytest.mark.usefixtures("both_paths")


def assert_gradient_is_right(model, feeds, of, wrt):
    rng, session = np.random.default_rng(0), open_session(model)
    cotangent = rng.standard_normal(run_session(session, feeds)[of].shape)
    again = onnx_ops.gradient(model, of, wrt)
    found = run_model(again, feeds | {again.graph.input[-1].name: cotangent})
    for name, gradient in zip(wrt, list(found.values())[-len(wrt) :], strict=True):
        direction = rng.standard_normal(feeds[name].shape)
        expected = central_difference(
            lambda arrays: np.sum(run_session(session, arrays)[of] * cotangent),
            feeds,
            name,
            direction,
        )
        assert np.sum(gradient * direction) == pytest.approx(expected, rel=1e-6, abs=1e-7), name


@pytest.mark.parametrize("output", ["gate", "reset_hidden_prev"])
def test_secondary_outputs_of_gru_unit(output):
    inputs = ops.gru_unit.sample(0, np.float64)
    assert_gradient_is_right(export_op("gru_unit", inputs), inputs, output, list(inputs))


@pytest.mark.parametrize(
    ("name", "impl"),
    [
        ("log_softmax", "graph"),
        ("log_softmax", "python"),
        ("gru_unit", "graph"),
        ("sequence_expand", "graph"),
        ("sequence_unpad", "graph"),
    ],
)
def test_second_derivatives(name, impl):
    if impl == "python":
        pytest.importorskip("onnxruntime_extensions")
    operator = ops.OPERATORS[name]
    sizes = {"B": 400, "N": 3000} if name == "sequence_expand" else {}  # enough for its loop
    inputs, main = operator.sample(0, np.float64, sizes=sizes), operator.outputs[0].name
    shape = operator.reference(inputs)[main].shape
    feeds = inputs | {f"{main}_grad": np.random.default_rng(1).standard_normal(shape)}
    values = [slot.name for slot in operator.values]
    model = export_op(name, inputs, grad=True, impl=impl)
    # The gradient of a linear operator depends on the cotangent alone.
    wrt = [*([] if name.startswith("sequence") else values), f"{main}_grad"]
    assert_gradient_is_right(model, feeds, f"{values[0]}_grad", wrt)


@pytest.mark.parametrize("of", ["warpctcgrad", "logits_grad"])
def test_ctc_refuses_a_second_derivative(of):
    with pytest.raises(GradientError, match=r"onnx_ops.warpctc.*'warpctcgrad' has no gradient"):
        onnx_ops.gradient(export_op("warpctc", grad=True), of, ["logits"])


def test_a_file_that_reads_one_output_of_gru_unit_in_a_loop():
    inputs = ops.gru_unit.sample(0, np.float64, without=["bias"])
    inputs["input"] = np.random.default_rng(1).standard_normal((3, *inputs["input"].shape))
    steps, first, weight = (graph.input(n, x.dtype, [None] * x.ndim) for n, x in inputs.items())
    (last,) = graph.scan(lambda h, x: ops.gru_unit(x, h, weight)[0], [first], [steps])
    model = graph.build([steps, first, weight], {"last": last})
    assert_gradient_is_right(model, inputs, "last", list(inputs))
