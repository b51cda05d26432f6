"""The interface of JVP, Jacobian and per-sample files: names, modes, sizes and refusals."""

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import GradientError, InputError, gradient, graph, jacobian, jvp, ops
from onnx_ops.autodiff import vjp
from onnx_ops.graph import op
from tests.derivatives.small import centred, mlp, normal, record_of, run
from tests.rules.differences import runner


def names(values):
    return [value.name for value in values]


def axes(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def test_names_and_declared_axes():
    forward = jvp(mlp(), ["y", "hidden"], ["x", "w1"])
    assert names(forward.graph.input) == ["x", "x_tangent", "w1_tangent"]
    assert names(forward.graph.output) == ["y", "hidden", "y_tangent", "hidden_tangent"]
    for model, name, expected in [
        (forward, "y_tangent", ["batch", 2]),
        (jacobian(mlp()), "x_jacobian", ["batch", 2, "batch", 3]),
        (jacobian(mlp(), per_sample=True), "x_jacobian", ["batch", 2, 3]),
        (gradient(mlp(), per_sample=True), "w1_grad", ["batch", 3, 4]),
    ]:
        assert {y.name: axes(y) for y in model.graph.output}[name] == expected


@pytest.mark.parametrize("batch", [0, 1, 5])
def test_one_file_serves_every_batch_size(batch):
    x, w1, b1, w2 = normal(batch, 3), normal(3, 4), normal(4), normal(4, 2)
    blocks = np.einsum("ih,bh,ho->boi", w1, 1 - np.tanh(x @ w1 + b1) ** 2, w2)
    whole = np.einsum("boi,bc->boci", blocks, np.eye(batch))
    for mode in ("forward", "reverse"):
        for per_sample, expected in [(True, blocks), (False, whole)]:
            found = run(jacobian(mlp(), mode=mode, per_sample=per_sample), x=x)["x_jacobian"]
            assert found.shape == expected.shape
            np.testing.assert_allclose(found, expected, atol=1e-5)
    each = run(gradient(mlp(), per_sample=True), x=x, y_grad=normal(batch, 2))["w1_grad"]
    assert each.shape == (batch, 3, 4)


@pytest.mark.parametrize(("outputs", "mode"), [(2, "reverse"), (9, "forward")])
def test_the_mode_with_fewer_passes_is_picked(outputs, mode):
    for model in (mlp(outputs=outputs), mlp(5, outputs=outputs)):
        assert record_of(jacobian(model)).mode == mode
        assert record_of(jacobian(model, per_sample=True)).mode == mode
    assert record_of(jacobian(mlp(outputs=outputs), wrt="w1", per_sample=True)).mode == "reverse"


def test_a_basis_that_is_taken_in_parts_gives_the_same(monkeypatch):
    model, x = mlp(between=centred), normal(5, 3)
    expected = run(jacobian(model), x=x)["x_jacobian"]
    monkeypatch.setattr("onnx_ops.autodiff.transforms.jacobians._PART_ELEMENTS", 70)
    for mode in ("forward", "reverse"):
        for batch in (5, "batch"):
            found = run(jacobian(mlp(batch, between=centred), mode=mode), x=x)["x_jacobian"]
            np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_result_past_the_limit_is_refused_with_its_size():
    with pytest.raises(InputError, match=r"have 600,000,000 elements \(2\.4 GB\).*268,435,456"):
        jacobian(mlp(10_000))
    assert record_of(jacobian(mlp(10_000), per_sample=True)).sample_axes == {"y": 0, "x": 0}
    limited = jacobian(mlp(), max_elements=24)
    assert run(limited, x=normal(2, 3))["x_jacobian"].size == 24
    with pytest.raises(Exception, match=r"more than 24 elements.*requested shape:\{54\}"):
        run(limited, x=normal(3, 3))


def test_where_samples_mix_there_is_a_warning_and_each_result_is_exact_in_its_batch():
    model, x, g = mlp(between=centred), normal(4, 3), normal(4, 2)
    whole = run(jacobian(model, wrt=["x", "w1"]), x=x)
    assert np.abs(whole["x_jacobian"][0, :, 1]).min() > 0
    with pytest.warns(UserWarning, match="may mix the samples"):
        each = run(gradient(model, wrt=["x", "w1"], per_sample=True), x=x, y_grad=g)
    for name, equation in [("w1", "bo,boij->bij"), ("x", "bo,bobi->bi")]:
        expected = np.einsum(equation, g, whole[f"{name}_jacobian"])
        np.testing.assert_allclose(each[f"{name}_grad"], expected, atol=1e-5)


def test_a_time_first_input_needs_its_batch_axis():
    x = graph.input("x", np.float32, ["steps", "rows", 3])
    y = op.Tanh(op.CumSum(x, 0) @ graph.weight("w", normal(3, 2))).sum(0)
    model, feeds = graph.build([x], {"y": y}), {"x": normal(5, 4, 3), "y_grad": normal(4, 2)}
    each = run(gradient(model, per_sample=True, batch_axis=1), **feeds)["w_grad"]
    alone = run(gradient(model), x=feeds["x"][:, 2:3], y_grad=feeds["y_grad"][2:3])["w_grad"]
    np.testing.assert_allclose(each[2], alone, atol=1e-5)
    with pytest.raises(InputError, match="cannot tell along which axis"):
        gradient(model, per_sample=True)


def test_every_derivative_uses_the_forward_passs_dropout_mask():
    x = graph.input("x", np.float32, ["batch", 40])
    y = op.Dropout(x * graph.weight("w", np.ones(40, np.float32)), 0.5, graph.constant(True))
    model, ones = graph.build([x], {"y": y}), np.ones((3, 40), np.float32)
    for file, feeds, read in [
        (jvp(model), {"x_tangent": ones}, lambda found: found["y_tangent"]),
        (jacobian(model, mode="forward"), {}, lambda found: found["x_jacobian"].sum((2, 3))),
        (jacobian(model, per_sample=True), {}, lambda found: found["x_jacobian"].sum(2)),
        (gradient(model, wrt="w", per_sample=True), {"y_grad": ones}, lambda f: f["w_grad"]),
    ]:
        found = run(file, x=ones, **feeds)
        assert set(found["y"].flat) == {0, 2} and np.array_equal(read(found), found["y"])


DIFFERENTIABLE = [x for x in ops.OPERATORS.values() if x.differentiable and x.forward is None]


@pytest.mark.slow
@pytest.mark.parametrize("operator", DIFFERENTIABLE, ids=lambda operator: operator.name)
def test_our_operators_jvp_is_the_transpose_of_their_gradient(operator):
    feeds, of = operator.sample(dtype=np.float64), operator.outputs[0].name
    model = onnx_ops.export_op(operator.name, feeds)
    tangents = {x.name: normal(*feeds[x.name].shape, dtype=np.float64) for x in operator.values}
    given = {f"{name}_tangent": v for name, v in tangents.items()}
    change = run(jvp(model, of, list(tangents)), **feeds, **given)[f"{of}_tangent"]
    g = normal(*change.shape, seed=1, dtype=np.float64)
    found = runner(gradient(model, of, list(tangents)))(feeds | {f"{of}_grad": g})
    expected = sum(np.vdot(found[f"{name}_grad"], v) for name, v in tangents.items())
    np.testing.assert_allclose(np.vdot(change, g), expected, rtol=1e-9)


def test_a_users_rule_gives_forward_mode():
    vjp("Tanh")(lambda node, g: op.Where(op.Equal(g, 0), 0, g * 3))
    x, v = graph.input("x", np.float32, [3]), normal(3)
    found = run(jvp(graph.build([x], {"y": op.Tanh(x)})), x=np.zeros(3, np.float32), x_tangent=v)
    np.testing.assert_allclose(found["y_tangent"], 3 * v, rtol=1e-6)


@pytest.mark.parametrize(
    "rule", [lambda g: op.Clip(g, -1.0, 1.0), op.Sign, lambda g: g / g.sum(), lambda g: g * g]
)
def test_one_that_is_not_linear_leaves_only_reverse_mode(rule):
    vjp("Sin")(lambda node, g: rule(g))
    in_a_loop = mlp(between=lambda h: graph.loop(lambda _, state: op.Sin(state), 2, [h])[0])
    for model in (mlp(between=op.Sin), in_a_loop):
        with pytest.raises(GradientError, match="not linear in the cotangent"):
            jvp(model)
    assert record_of(jacobian(mlp(between=op.Sin, outputs=9))).mode == "reverse"


@pytest.mark.filterwarnings("ignore:.*may mix the samples")
def test_a_node_without_a_rule_is_refused_by_name():
    model = mlp()
    tanh = next(node for node in model.graph.node if node.op_type == "Tanh")
    tanh.domain, tanh.name = "other", "mystery"
    model.opset_import.append(onnx.helper.make_opsetid("other", 1))
    hidden = onnx.helper.make_tensor_value_info(tanh.output[0], 1, ["batch", 4])
    model.graph.value_info.append(hidden)
    for make in (jvp, jacobian, lambda m: gradient(m, wrt="w1", per_sample=True)):
        with pytest.raises(GradientError, match="'mystery': it has no gradient rule"):
            make(model)


@pytest.mark.parametrize("batch", ["batch", pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("loss", ["cross-entropy", "causal-lm"])
@pytest.mark.filterwarnings("error")
def test_a_samples_loss_is_that_of_a_batch_of_one(loss, batch):
    def model(batch):
        ids = graph.input("input_ids", np.int64, [batch, 4])
        hidden = op.CumSum(op.Gather(graph.weight("table", normal(7, 3)), ids), 1)
        return graph.build([ids], {"logits": op.Tanh(hidden) @ graph.weight("head", normal(3, 7))})

    ids = np.array([[1, 2, 2, 6], [0, 2, 5, 5], [3, 3, 3, 4]])
    feeds = {"input_ids": ids, "labels": np.where(ids == 5, -100, ids)}
    each = run(gradient(model(batch), loss=loss, per_sample=True), **feeds)
    alone = runner(gradient(model(1), loss=loss))
    for i in range(3):
        one = alone({name: x[i : i + 1] for name, x in feeds.items()})
        np.testing.assert_allclose(each["loss_per_sample"][i], one["loss"], rtol=1e-5)
        for name in ("table_grad", "head_grad"):
            np.testing.assert_allclose(each[name][i], one[name], atol=1e-5)


def test_a_loss_that_joins_the_samples_is_refused():
    with pytest.raises(GradientError, match="no losses of their own"):
        gradient(mlp(), loss=lambda model: op.Sqrt((model["y"] ** 2).sum()), per_sample=True)


def test_a_tangent_of_another_shape_stops_the_run():
    with pytest.raises(Exception, match="x_tangent must have the shape of x"):
        run(jvp(mlp()), x=normal(2, 3), x_tangent=normal(1, 3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: jacobian(m, mode="backward"), "there is no mode 'backward'"),
        (lambda m: jacobian(m, ["y", "hidden"]), "of one tensor"),
        (lambda m: jacobian(m, max_elements=0), "max_elements"),
        (lambda m: jacobian(m, batch_axis=0), "no use without `per_sample`"),
        (lambda m: jvp(m, wrt="w3"), "w3"),
        (lambda m: gradient(m, per_sample=True, batch_axis=2), "the batch axis is 2"),
        (lambda m: gradient(m, per_sample="yes"), "must be True or False"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(InputError, match=message):
        make(mlp())
