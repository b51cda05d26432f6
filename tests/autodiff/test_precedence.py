"""A user's rule or lowering comes before everything of ours."""

import numpy as np
import pytest

import onnx_ops
from onnx_ops import graph
from onnx_ops.autodiff import lowering
from tests.autodiff.test_walk import X, parse, run

ONES = np.ones_like(X)
MICROSOFT = "com.microsoft"


def model_of(body):
    model = parse(body)
    model.opset_import.add(domain=MICROSOFT, version=1)
    return model


def register(how, op_type, domain):
    """The node's first input gets 3 times its cotangent."""
    if how == "rule":
        onnx_ops.vjp(op_type, domain=domain)(lambda node, g: [3 * g, *[None] * len(node.inputs)])
    else:
        lowering(op_type, domain=domain)(lambda node: 3 * node.input)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


# The operator, its domain, the model's nodes, and the gradient under `register`.
CASES = {
    "our rule": ("Tanh", "", "y = Tanh(x)", 3),
    "a gradient of zero": ("Round", "", "y = Round(x)", 3),
    "behind a gradient of zero": ("Sign", "", "h = Mul(x, w) y = Sign(h)", [6, 9]),
    "a schema's body": ("Mish", "", "y = Mish(x)", 3),
    "a rewrite": ("Sigmoid", "", "s = Sigmoid(x) y = Mul(x, s)", sigmoid(X) + 3 * X),
    "a rewrite into one operator": (
        "HardSigmoid",
        "",
        "s = HardSigmoid<alpha = 0.16666667>(x) y = Mul(x, s)",
        X / 6 + 0.5 + 3 * X,
    ),
    "a fused operator": ("FastGelu", MICROSOFT, f"y = {MICROSOFT}.FastGelu(x)", 3),
    "one with a bias": ("BiasGelu", MICROSOFT, f"y = {MICROSOFT}.BiasGelu(x, w)", 3),
    "in a branch": (
        "Round",
        "",
        """c = Constant<value = bool {1}>()
        y = If(c) <then_branch = a () => (float[n,2] t) { t = Round(x) },
                   else_branch = b () => (float[n,2] e) { e = Neg(x) }>""",
        3,
    ),
}


@pytest.mark.parametrize("how", ["rule", "lowering"])
@pytest.mark.parametrize("case", CASES)
def test_the_users_comes_first_and_the_forward_pass_stays(case, how):
    op_type, domain, body, expected = CASES[case]
    model = model_of(body)
    register(how, op_type, domain)
    results = run(onnx_ops.gradient(model, wrt="x"), x=X, y_grad=ONES)
    np.testing.assert_allclose(results["y"], run(model, x=X)["y"], atol=1e-6)
    np.testing.assert_allclose(results["x_grad"], ONES * expected, rtol=1e-5)


@pytest.mark.parametrize("how", ["rule", "lowering"])
def test_it_comes_before_the_body_of_a_local_function(how):
    x = graph.input("x", np.float32, ["n", 2])
    (y,) = graph.call(lambda x: [x * x], [x], name="Square", domain="mine")
    register(how, "Square", "mine")
    results = run(onnx_ops.gradient(graph.build([x], {"y": y}), wrt="x"), x=X, y_grad=ONES)
    np.testing.assert_array_equal([results["y"], results["x_grad"]], [X * X, 3 * ONES])


def test_a_straight_through_rule_makes_the_weight_behind_it_train():
    onnx_ops.vjp("Round")(lambda node, g: g)
    model = model_of("h = Mul(x, w) y = Round(h)")
    trainer = onnx_ops.Trainer(model, loss=lambda m: m["y"].sum(), optimizer="sgd", lr=1, threads=1)
    trainer.step({"x": X})
    np.testing.assert_allclose(trainer.weights()["w"], [2, 3] - X.sum(0))


def test_the_users_last_rule_comes_before_the_users_lowering():
    onnx_ops.vjp("Tanh")(lambda node, g: 2 * g)
    onnx_ops.vjp("Tanh")(lambda node, g: 5 * g)
    register("lowering", "Tanh", "")
    results = run(onnx_ops.gradient(model_of("y = Tanh(x)"), wrt="x"), x=X, y_grad=ONES)
    np.testing.assert_array_equal(results["x_grad"], 5 * ONES)


def test_a_fused_node_off_the_path_stays_as_it_is():
    model = model_of(f"h = {MICROSOFT}.FastGelu(x) y = Mul(h, w)")
    result = onnx_ops.gradient(model, wrt="w")
    op_types = [node.op_type for node in result.graph.node]
    assert "FastGelu" in op_types and "Tanh" not in op_types
    expected = run(model, x=X)["y"].sum(0) / [2, 3]
    np.testing.assert_allclose(run(result, x=X, y_grad=ONES)["w_grad"], expected, rtol=1e-5)
