"""What the backward walk promises, whatever the operators."""

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import GradientError, InputError, graph
from onnx_ops.autodiff import gradients
from onnx_ops.graph import op

X = np.array([[0.5, -1.0], [2.0, 0.25]], np.float32)


def parse(body, inputs="float[n,2] x", outputs="float[n,2] y", weights="", opset=18):
    imports = f'["": {opset}, "other": 1]'
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: {imports}> main ({inputs}) => ({outputs}) "
        f"<float[2] w = {{2, 3}}{weights}> {{ {body} }}"
    )


def run(model, **feeds):
    session = onnx_ops.session(model, threads=1)
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, feeds), strict=True))


def test_an_intermediate_tensor_is_returned_with_its_gradient():
    model = onnx_ops.gradient(parse("h = Mul(x, w) y = Mul(h, h)"), wrt=["h", "w"])
    results = run(model, x=X, y_grad=np.ones_like(X))
    np.testing.assert_allclose(results["h"], X * [2, 3])
    np.testing.assert_allclose(results["h_grad"], 2 * X * [2, 3])
    np.testing.assert_allclose(results["w_grad"], (2 * X * X * [2, 3]).sum(0))


def test_streamlining_spares_a_tensor_or_literal_that_is_asked_for():
    body = "up = Add(x, three) ramp = Clip(up, zero, six) top = Mul(x, ramp) y = Div(top, six)"
    model = parse(body, weights=", float three = {3}, float zero = {0}, float six = {6}")
    for name, expected in {"ramp": X / 6, "three": X.sum() / 6}.items():
        results = run(onnx_ops.gradient(model, wrt=["x", name]), x=X, y_grad=np.ones_like(X))
        np.testing.assert_allclose(results[f"{name}_grad"], expected, rtol=1e-6)


def test_frozen_layers_get_no_backward_nodes():
    model = parse("a = Tanh(x) b = Sigmoid(a) y = Mul(b, w)")
    names = [node.name for node in onnx_ops.gradient(model, wrt=["w"]).graph.node]
    assert {name.split("/")[0] for name in names if "/grad/" in name} == {"y"}


def test_one_error_lists_every_blocker():
    body = "h = Mul(x, w) [first] a = other.Mystery(h) b = Tanh(a) [second] y = other.Riddle(b)"
    with pytest.raises(GradientError) as caught:
        onnx_ops.gradient(parse(body), wrt=["w"])
    nodes = [blocker.node for blocker in caught.value.blockers]
    assert nodes == ["other.Mystery 'first'", "other.Riddle 'second'"]


def test_a_blocker_inside_a_branch_is_named():
    body = """y = If(flag) <then_branch = yes () => (float[n,2] a) { [inner] a = other.Mystery(x) },
        else_branch = no () => (float[n,2] b) { b = Neg(x) }>"""
    with pytest.raises(GradientError, match=r"other.Mystery 'inner' in If"):
        onnx_ops.gradient(parse(body, "float[n,2] x, bool flag"), wrt=["x"])


@pytest.mark.parametrize("declared", ["", ", float[n,2] a"])
def test_a_foreign_node_off_the_path_blocks_nothing(declared):
    model = parse("a = other.Mystery(x) y = Mul(a, w)", weights=declared)
    result = onnx_ops.gradient(model, wrt=["w"])
    assert [x.name for x in result.graph.output] == ["y", "w_grad"]
    assert "Mystery" in [node.op_type for node in result.graph.node]


def test_the_path_through_a_quantiser_is_not_cut():
    body = """h = Mul(x, w)
        [squeeze] q, scale, zero = DynamicQuantizeLinear(h)
        product = MatMulInteger(q, table, zero)
        real = Cast<to = 1>(product)
        y = Add(real, h)"""
    model = parse(body, weights=", uint8[2,2] table = {1, 2, 3, 4}")
    results = run(onnx_ops.gradient(model, wrt=["h"]), x=X, y_grad=X)
    step = (max(results["h"].max(), 0) - min(results["h"].min(), 0)) / 255
    np.testing.assert_allclose(results["h_grad"], X + X @ [[1, 3], [2, 4]] / step, rtol=1e-5)


def test_quantised_weights_still_give_the_inputs_gradient():
    weights = ", int8[2,2] table = {1, 2, 3, 4}, float scale = {0.5}"
    model = parse("real = DequantizeLinear(table, scale) y = MatMul(x, real)", weights=weights)
    results = run(onnx_ops.gradient(model, wrt=["x"]), x=X, y_grad=X)
    np.testing.assert_allclose(results["x_grad"], X @ np.array([[1, 3], [2, 4]]) / 2)


def test_a_float16_file_is_differentiated_in_float32():
    x = graph.input("x", np.float16, ["n", 2])
    half = op.Tanh(x * graph.weight("w", np.array([2, 3], np.float16)))
    model = graph.build([x], {"y": half.astype(np.float32).astype(np.float16)})
    with pytest.raises(GradientError, match="gradients underflow"):
        onnx_ops.autodiff.gradients(half, [x])
    results = run(onnx_ops.gradient(model), x=X.astype(np.float16), y_grad=np.ones_like(X))
    assert (results["y"].dtype, results["w_grad"].dtype) == (np.float16, np.float32)
    expected = (X / np.cosh(X * [2, 3]) ** 2).sum(0)
    np.testing.assert_allclose(results["w_grad"], expected, rtol=1e-4)


def test_random_numbers_in_a_loop_are_refused():
    x = graph.input("x", np.float32, [2])
    (y,) = graph.loop(lambda _, h: h * op.RandomUniformLike(h), 2, [x])
    with pytest.raises(GradientError, match="random"):
        gradients(y, [x])


def test_a_cotangent_that_would_broadcast_is_rejected():
    model = onnx_ops.gradient(parse("y = Mul(x, w)"))
    with pytest.raises(Exception, match="y_grad must have the shape of its output"):
        run(model, x=X, y_grad=X[:1])


def test_hessian_vector_product():
    first = onnx_ops.gradient(parse("h = Mul(x, w) square = Mul(h, h) y = Mul(square, h)"))
    second = onnx_ops.gradient(first, of="w_grad", wrt=["w"])
    vector = np.array([1, -2], np.float32)
    results = run(second, x=X, y_grad=np.ones_like(X), w_grad_grad=vector)
    np.testing.assert_allclose(results["w_grad_2"], 6 * (X**3).sum(0) * [2, 3] * vector, rtol=1e-6)


def test_weights_of_one_name_in_two_branches_stay_apart():
    body = """y = If(flag) <
        then_branch = yes () => (float[n,2] a) <float[2] v = {1, 2}> { a = Mul(x, v) },
        else_branch = no () => (float[n,2] b) <float[2] v = {3, 4}> { b = Add(x, v) }>"""
    model = onnx_ops.gradient(parse(body, "float[n,2] x, bool flag"), wrt=["v*"])
    results = run(model, x=X, flag=np.array(True), y_grad=np.ones_like(X))
    np.testing.assert_allclose(results["v_grad"], X.sum(0))
    np.testing.assert_array_equal(results["v#2_grad"], 0)


def test_the_callers_model_is_not_changed():
    model = parse("c = Constant<value = float[2] {5, 7}>() h = Mul(x, c) y = Mul(h, w)", opset=11)
    before = model.SerializeToString()
    onnx_ops.gradient(model, wrt=["c", "w"])
    assert model.SerializeToString() == before


def test_external_weights_travel_with_the_result(tmp_path):
    x = graph.input("x", np.float32, ["n", 2])
    model = graph.build([x], {"y": x @ graph.weight("w", X)})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    results = run(onnx_ops.gradient(tmp_path / "m.onnx", wrt=["x"]), x=X, y_grad=X)
    np.testing.assert_allclose(results["x_grad"], X @ X.T)


def test_an_empty_batch_gives_zero_gradients():
    x, z = (graph.input(name, np.float32, ["n", 2]) for name in "xz")
    y = op.Softmax((x * z) @ graph.weight("w", X) + graph.weight("b", X[0]))
    empty = np.zeros((0, 2), np.float32)
    model = onnx_ops.gradient(graph.build([x, z], {"y": y}), wrt=["w", "b", "z"])
    results = run(model, x=empty, z=X[:1], y_grad=empty)
    for name, shape in {"w": (2, 2), "b": (2,), "z": (1, 2)}.items():
        np.testing.assert_array_equal(
            results[f"{name}_grad"], np.zeros(shape, np.float32), strict=True
        )


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_padded_steps_get_exactly_zero_even_if_they_hold_nan(kind):
    rng = np.random.default_rng(0)
    width = 2 * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    x = graph.input("x", np.float32, ["t", "n", 2])
    w, r = (graph.weight(name, rng.standard_normal((2, width, 2), np.float32)) for name in "wr")
    lengths = np.array([3, 1], np.int32)
    y = getattr(op, kind)(x, w, r, None, lengths, hidden_size=2, direction="bidirectional")
    steps = rng.standard_normal((3, 2, 2), np.float32)
    steps[1:, 1] = np.nan
    model = onnx_ops.gradient(graph.build([x], {"y": y}), wrt=["x", "w", "r"])
    results = run(model, x=steps, y_grad=np.ones((3, 2, 2, 2), np.float32))
    np.testing.assert_array_equal(results["x_grad"] == 0, np.isnan(steps))
    assert np.isfinite(results["w_grad"]).all() and np.isfinite(results["r_grad"]).all()


@pytest.mark.parametrize(("given", "written"), [((4, 11), (10, 18)), ((11, 23), (11, 23))])
def test_versions_are_ours_or_the_models_own_if_newer(given, written):
    model = parse("y = Mul(x, w)", opset=given[1])
    model.ir_version = given[0]
    result = onnx_ops.gradient(model)
    assert (result.ir_version, result.opset_import[0].version) == written


def test_several_outputs_each_get_a_cotangent_and_their_gradients_add():
    model = parse("h = Mul(x, w) y = Mul(h, h) z = Neg(x)", outputs="float[n,2] y, float[n,2] z")
    result, w = onnx_ops.gradient(model, of=["y", "z", "h"], wrt=["x", "w"]), np.array([2, 3])
    results = run(result, x=X, y_grad=X, z_grad=X + 1, h_grad=X + 2)
    at_h = 2 * X * w * X + X + 2
    np.testing.assert_allclose(results["x_grad"], at_h * w - (X + 1), rtol=1e-6)
    np.testing.assert_allclose(results["w_grad"], (at_h * X).sum(0), rtol=1e-6)
    report = onnx_ops.validate(result)
    assert report.ok, report
    assert any(check.name == "gradients" and check.status == "passed" for check in report.checks)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"of": []}, "a name or a list"),
        ({"of": ["y", 1]}, "a name or a list"),
        ({"of": ["y", "y"]}, "twice"),
        ({"of": ["y", "absent"]}, "'absent'"),
        ({"of": ["y", "h"], "loss": "mse"}, "reads one tensor"),
    ],
)
def test_a_bad_list_of_outputs(arguments, message):
    with pytest.raises(InputError, match=message):
        onnx_ops.gradient(parse("h = Mul(x, w) y = Mul(h, h)"), **arguments)
