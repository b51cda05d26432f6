"""`validate` passes right JVP, Jacobian and per-sample files, and names a wrong tensor."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnx_ops
from onnx_ops import gradient, graph, jacobian, jvp, validate
from onnx_ops.autodiff import vjp
from onnx_ops.graph import op
from tests.derivatives.small import centred, mlp, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*may mix the samples")
WRT = ["x", "w1", "b1", "w2"]
KINDS = {
    "jvp": lambda model: jvp(model, wrt=WRT),
    "jacobian": lambda model: jacobian(model, wrt=WRT),
    "blocks": lambda model: jacobian(model, wrt=WRT, per_sample=True),
    "per-sample": lambda model: gradient(model, wrt=WRT, per_sample=True),
    "losses": lambda model: gradient(model, wrt=WRT, loss="cross-entropy", per_sample=True),
}


def judged(model, inputs=None, **options):
    report = validate(model, inputs, **options)
    checks = [check for check in report.checks if check.name == "gradients"]
    assert checks and all(check.name == "gradients" for check in report.failures), report
    return checks


def assert_passes(model, inputs=None, **options):
    checks = judged(model, inputs, **options)
    assert all(check.status == "passed" for check in checks), checks
    return checks


def changed(model, name, op_type, *operands, **attrs):
    """`model`, with a node in front of its input `name`, or else behind that output."""
    body, inner = model.graph, f"{name}/inner"
    is_input = name in [x.name for x in body.input]
    for node in body.node:
        for names in (node.input, node.output):
            names[:] = [inner if x == name else x for x in names]
    stored = [numpy_helper.from_array(x, f"{name}/{i}") for i, x in enumerate(operands)]
    body.initializer.extend(stored)
    source, target = (name, inner) if is_input else (inner, name)
    node = helper.make_node(op_type, [source, *(x.name for x in stored)], [target], **attrs)
    body.node.insert(0 if is_input else len(body.node), node)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_a_right_file_passes_on_generated_inputs(kind):
    assert len(assert_passes(KINDS[kind](mlp()), gradients=True)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_also_passes_where_samples_mix(kind):
    assert_passes(KINDS[kind](mlp(between=centred)), {"x": normal(3, 3)})


@pytest.mark.parametrize("kind", KINDS)
def test_one_tensor_that_is_off_by_a_thousandth_is_named(kind):
    suffix = {"jvp": "tangent", "jacobian": "jacobian", "blocks": "jacobian"}.get(kind, "grad")
    model = changed(KINDS[kind](mlp()), f"b1_{suffix}", "Mul", np.float32(1.001))
    (check,) = judged(model, {"x": normal(3, 3)})
    assert (check.status, check.tensor) == ("failed", "b1") and "0.10%" in check.message


def test_gradients_in_the_wrong_samples_rows_fail():
    model = changed(KINDS["per-sample"](mlp()), "w1_grad", "Gather", np.array([1, 0, 2]))
    assert [(c.status, c.tensor) for c in judged(model, {"x": normal(3, 3)})] == [("failed", "w1")]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_rule_fails(kind):
    vjp("Tanh")(lambda node, g: g * (1 - node.output))
    checks = judged(KINDS[kind](mlp()), {"x": normal(3, 3)})
    assert {check.tensor for check in checks if check.status == "failed"} == {"x", "w1", "b1"}


@pytest.mark.slow
def test_a_jacobian_of_another_shape_fails():
    model = changed(jacobian(mlp()), "x_jacobian", "Transpose", perm=[2, 3, 0, 1])
    model.graph.output[-1].type.tensor_type.ClearField("shape")
    (check,) = judged(model, {"x": normal(4, 3)})
    assert check.status == "failed" and "[4, 3, 4, 2]" in check.message


@pytest.mark.slow
def test_derivatives_of_derivative_files_pass():
    model = mlp(batch=None)
    first = gradient(model, wrt="x")
    assert_passes(jacobian(first, "x_grad"))
    assert_passes(jvp(first, "x_grad"))
    assert_passes(gradient(jvp(model, wrt=["x", "hidden"]), "y_tangent"))
    assert_passes(jacobian(jacobian(model, per_sample=True), "x_jacobian", per_sample=True))


@pytest.mark.slow
def test_a_kink_is_no_fault():
    x = graph.input("x", np.float32, ["batch", 3])
    model = graph.build([x], {"y": op.Relu(x @ -normal(3, 3))})
    (check,) = assert_passes(jacobian(model), {"x": np.zeros((2, 3), np.float32)})
    assert "kink" in check.message


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_quantiser_is_measured_straight_through(kind):
    def quantised(hidden):
        scale, zero = np.float32(0.005), np.int8(0)  # it clips beyond 0.64
        return op.DequantizeLinear(op.QuantizeLinear(hidden, scale, zero), scale, zero)

    (check,) = assert_passes(KINDS[kind](mlp(between=quantised)), {"x": normal(3, 3)})
    assert "straight through" in check.message


def test_a_record_that_does_not_fit_the_file_is_refused():
    model = jacobian(mlp())
    del model.graph.output[-1]
    with pytest.raises(onnx_ops.InputError, match="names 'x_jacobian', which it lacks"):
        validate(model)
    model.metadata_props[-1].value = "[]"
    with pytest.raises(onnx_ops.InputError, match="is damaged"):
        validate(model)
