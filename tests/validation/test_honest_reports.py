"""A report says ok only of what it checked, and users' own rules are checked too."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime_extensions as extensions
import pytest

import onnx_ops
from onnx_ops import graph
from onnx_ops.cli import main
from onnx_ops.graph import op
from tests.validation.models import assert_clean, found, network, parse

FLOAT = extensions.PyCustomOpDef.dt_float


# At import, since registering breaks the sessions that exist.
@extensions.onnx_op(op_type="ai.onnx.contrib.tests::LeakyCube", inputs=[FLOAT], outputs=[FLOAT])
def leaky_cube(x):
    return np.where(x > 0, x**3 + x, 0.1 * x).astype(np.float32)


def around(node, size=6):
    text = f"""g (float[n,{size}] x) => (float[n,3] y) {{
        a = MatMul(x, w)  {node}  y = MatMul(b, v)
    }}"""
    model = parse(text, w=(size, size), v=(size, 3))
    model.opset_import.add(domain="ai.onnx.contrib.tests", version=1)
    return model


def assert_judged(report, factor):
    """A right rule passes. A wrong one fails for the tensors before it, and for no other."""
    if factor == 1:
        assert report.ok and found(report, "gradients", "passed"), report
    else:
        assert {check.tensor for check in report.failures} == {"x", "w"}, report


@pytest.mark.parametrize("factor", [1, 1.05])
def test_a_rule_for_a_python_op_of_the_extensions(factor):
    @onnx_ops.vjp("LeakyCube", domain="ai.onnx.contrib.tests", like_input=0)
    def rule(node, g):
        return g * op.Where(node.input > 0, 3 * node.input * node.input + 1, 0.1) * factor

    model = around("b = ai.onnx.contrib.tests.LeakyCube(a)", 40)
    assert_judged(onnx_ops.validate(model, gradients=True), factor)


@pytest.mark.parametrize("factor", [1, 1.05])
def test_a_rule_for_a_kernel_without_a_reference(factor):
    @onnx_ops.vjp("Inverse", domain="com.microsoft", like_input=0)
    def rule(node, g):
        transposed = node.output.swapaxes(-1, -2)
        return -(transposed @ g @ transposed) * factor

    x = np.eye(3, dtype=np.float32) + 0.25
    report = onnx_ops.validate(around("b = com.microsoft.Inverse(a)", 3), {"x": x}, gradients=True)
    assert_judged(report, factor)


def with_operator(operator):
    x, rng = graph.input("x", np.float32, ["n", 4]), np.random.default_rng(0)
    w, v = (graph.weight(name, rng.standard_normal((4, 4), np.float32)) for name in "wv")
    return graph.build([x], {"y": operator(x @ w) @ v})


@pytest.mark.parametrize("factor", [1, 1.05])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("by_rule", [False, True])
def test_the_gradient_of_an_operator_in_numpy(factor, dtype, by_rule):
    @onnx_ops.operator
    def wave(x):
        return np.sin(x.astype(dtype))

    if by_rule:
        onnx_ops.vjp("wave", domain="onnx_ops")(lambda node, g: g * op.Cos(node.input) * factor)
    else:
        wave.gradient(lambda x, out_grad: out_grad * np.cos(x) * factor)
    report = onnx_ops.validate(with_operator(wave), gradients=True)
    assert_judged(report, factor)
    assert ("0.2% only" in str(report)) == (dtype == np.float32 and factor == 1)


@pytest.mark.parametrize("factor", [1, 1.001])
def test_a_rule_that_brings_a_python_op_in(factor):
    @onnx_ops.operator
    def cosine(x):
        return np.cos(x) * factor

    onnx_ops.vjp("Sin")(lambda node, g: g * cosine(node.input))
    assert_judged(onnx_ops.validate(with_operator(op.Sin), gradients=True), factor)


def test_the_weights_are_checked_although_an_input_is_blocked():
    text = "g (float[3,3] x) => (float[3,2] y) { a = com.microsoft.Trilu(x)  y = MatMul(a, w) }"
    report = onnx_ops.validate(parse(text, w=(3, 2)), gradients=True)
    assert "Trilu" in report.failures[0].message
    assert "1 of 1 gradients" in found(report, "gradients", "passed")[0].message


def test_no_ok_without_a_checked_gradient(tmp_path, capsys):
    text = "g (string[n] s) => (float[n] y) { x = Cast<to=1>(s)  y = Mul(x, weight) }"
    onnx.save(parse(text, weight=(1,)), path := tmp_path / "m.onnx")
    assert onnx_ops.validate(path).ok
    assert onnx_ops.validate(path, {"s": np.array(["1.5"])}, gradients=True).ok
    with pytest.raises(SystemExit, match="1"):
        main(["validate", str(path), "--gradients", "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["format"], printed["ok"], printed["reports"][0]["ok"]) == (1, False, False)
    assert printed["reports"][0]["checks"][-1]["message"] == "no gradient could be checked"


ROOT_MEAN_SQUARE = """g (float16[2,4] x) => (float16[2,4] y) {
    [square] s = Mul(x, x)  m = ReduceMean(s)  r = Sqrt(m)  y = Div(x, r)
}"""


@pytest.mark.parametrize("gradients", [False, True])
def test_float16_overflow_that_the_cpu_hides(gradients):
    model, x = parse(ROOT_MEAN_SQUARE), np.full((2, 4), 300, np.float16)
    report = onnx_ops.validate(model, {"x": x}, gradients=gradients)
    (warning,) = found(report, "float16", "warning")
    assert found(report, "finite", "passed")
    assert (warning.node, warning.tensor) == ("Mul 'square'", "s")
    assert "9e+04" in warning.message
    assert found(onnx_ops.validate(model, {"x": x / 2}), "float16", "passed")


def test_a_mask_may_overflow_to_minus_infinity():
    text = (
        "g (float16[3] x) => (float16[3] y) { a = Add(x, mask)  b = Add(a, mask)  y = Softmax(b) }"
    )
    assert_clean(onnx_ops.validate(parse(text, mask=np.float16([0, 0, -65504]))))


def test_a_sum_that_overflows_downwards_is_no_mask():
    text = "g (float16[3] x) => (float16[3] y) { a = Add(x, x)  y = Div(a, x) }"
    report = onnx_ops.validate(parse(text), {"x": np.full(3, -60000, np.float16)})
    assert found(report, "float16", "warning"), report


def test_to_float32_says_when_there_is_nothing_to_convert(tmp_path, capsys):
    onnx.save(network(), source := tmp_path / "m.onnx")
    with pytest.warns(UserWarning, match="nothing to convert"):
        assert onnx_ops.to_float32(source).graph.initializer == network().graph.initializer
    for model, says in ((network(), True), (parse(ROOT_MEAN_SQUARE), False)):
        onnx.save(model, source)
        with warnings.catch_warnings(action="always"), pytest.raises(SystemExit, match="0"):
            main(["to-float32", str(source), "-o", str(tmp_path / "wide.onnx")])
        assert ("nothing to convert" in capsys.readouterr().err) == says
