"""The gradient check catches faults, names the tensor, and lets rounding and kinks pass."""

from dataclasses import replace

import numpy as np
import pytest

import onnx_ops
from onnx_ops import graph, ops
from onnx_ops.autodiff.registry import RULES
from onnx_ops.graph import op
from tests.validation.models import assert_clean, found, network, parse, scale_output


def scaled(index, factor):
    """The true rule, with one input's gradient multiplied."""

    def rule(true, node, g):
        result = true(node, g)
        listed = list(result) if isinstance(result, list | tuple) else [result]
        listed[index] = listed[index] * factor
        return listed

    return rule


def wrong(formula):
    return lambda true, node, g: formula(node, g)


# The operator, its attributes, the shapes of its inputs, the broken rule, and the spoilt input.
BROKEN = [
    ("Tanh", "", [(3, 4)], wrong(lambda n, g: g * (1 - n.output)), 0),
    ("Sigmoid", "", [(3, 4)], wrong(lambda n, g: g * n.input * (1 - n.input)), 0),
    ("Relu", "", [(3, 4)], wrong(lambda n, g: g), 0),
    ("LeakyRelu", "", [(3, 4)], wrong(lambda n, g: op.Where(n.input > 0, g, 0.0)), 0),
    ("Exp", "", [(3, 4)], wrong(lambda n, g: g * n.input), 0),
    ("Sin", "", [(3, 4)], wrong(lambda n, g: -g * op.Cos(n.input)), 0),
    ("Abs", "", [(3, 4)], wrong(lambda n, g: g), 0),
    ("Erf", "", [(3, 4)], wrong(lambda n, g: g * op.Exp(-n.input * n.input) * 1.13), 0),
    ("Softmax", "", [(3, 4)], wrong(lambda n, g: g * n.output * (1 - n.output)), 0),
    ("LogSoftmax", "", [(3, 3)], wrong(lambda n, g: g - op.Exp(n.output) * g.sum(0, True)), 0),
    ("Transpose", "<perm=[1,2,0]>", [(3, 3, 3)], wrong(lambda n, g: g.transpose(1, 2, 0)), 0),
    ("Sub", "", [(3, 4), (4,)], wrong(lambda n, g: [g, g]), 1),
    ("Add", "", [(3, 4), (4,)], wrong(lambda n, g: [g, g.mean(0)]), 1),
    ("Mul", "", [(3, 4), (3, 4)], wrong(lambda n, g: [g * n.inputs[1], None]), 1),
    ("Div", "", [(3, 4), (3, 4)], scaled(1, -1), 1),
    ("Max", "", [(3, 4), (3, 4)], wrong(lambda n, g: [g / 2, g / 2]), 0),
    ("MatMul", "", [(3, 3), (3, 3)], wrong(lambda n, g: [g @ n.inputs[1], n.input @ g]), 1),
    ("Gemm", "<beta=0.5>", [(3, 4), (4, 2), (2,)], scaled(2, 2), 2),
    ("Concat", "<axis=0>", [(2, 3), (2, 3)], wrong(lambda n, g: [g[:2], g[:2]]), 1),
    ("ReduceMean", "", [(3, 4)], scaled(0, 12), 0),
    ("Conv", "", [(2, 3, 6, 6), (4, 3, 3, 3), (4,)], scaled(2, 1.05), 2),
    ("Conv", "", [(2, 3, 6, 6), (4, 3, 3, 3), (4,)], scaled(1, np.float32([1, 1, 0])), 1),
    ("MaxPool", "<kernel_shape=[2,2], ceil_mode=1>", [(1, 2, 4, 4)], scaled(0, 0.99), 0),
    ("AveragePool", "<kernel_shape=[2,2]>", [(1, 2, 4, 4)], scaled(0, 4), 0),
    ("PRelu", "", [(3, 4), (4,)], scaled(1, 0), 1),
    ("InstanceNormalization", "", [(2, 3, 5), (3,), (3,)], scaled(1, 1.01), 1),
]


@pytest.mark.parametrize(("op_type", "attrs", "shapes", "broken", "spoilt"), BROKEN)
def test_broken_rule(monkeypatch, op_type, attrs, shapes, broken, spoilt):
    inputs = ", ".join(f"float{list(shape)} x{index}" for index, shape in enumerate(shapes))
    names = ", ".join(f"x{index}" for index in range(len(shapes)))
    model = parse(f"g ({inputs}) => (float[] y) {{ y = {op_type}{attrs}({names}) }}")
    assert found(onnx_ops.validate(model, gradients=True), "gradients", "passed")
    true = RULES["", op_type]
    rule = replace(true, function=lambda node, g: broken(true.function, node, g))
    monkeypatch.setitem(RULES, ("", op_type), rule)
    report = onnx_ops.validate(model, gradients=True)
    assert f"x{spoilt}" in [check.tensor for check in found(report, "gradients", "failed")], report


@pytest.mark.parametrize(
    ("name", "factor"),
    [("b2", 1.05), ("b2", 0), ("w1", 0.998), ("hidden", 1.05), ("x", -1), ("b2", [1, 1.05, 1])],
)
def test_a_changed_file_fails_on_that_tensor_alone(name, factor):
    model = onnx_ops.gradient(network(), wrt=["w*", "b*", "x", "hidden"])
    assert_clean(onnx_ops.validate(model))
    scale_output(model.graph, f"{name}_grad", factor)
    assert {check.tensor for check in onnx_ops.validate(model).failures} == {name}


def test_a_tensor_of_little_effect_counts_as_much_as_any():
    text = """g (float[batch, 4] x) => (float[batch, 4] y) <float faint = {1e-5}> {
        a = MatMul(x, w)  b = Mul(v, faint)  y = Add(a, b)
    }"""
    model = onnx_ops.gradient(parse(text, w=(4, 4), v=(4,)))
    assert_clean(onnx_ops.validate(model))
    scale_output(model.graph, "v_grad", 1.05)
    assert {check.tensor for check in onnx_ops.validate(model).failures} == {"v"}


def test_the_gradient_of_a_sampling_grid():
    model = parse("g (float[1, 2, 4, 4] x) => (float[] y) { y = GridSample(x, w) }", w=(1, 3, 3, 2))
    gradient = onnx_ops.gradient(model, wrt=["w"])
    assert found(onnx_ops.validate(gradient), "gradients", "passed")
    scale_output(gradient.graph, "w_grad", 1.05)
    assert [check.tensor for check in onnx_ops.validate(gradient).failures] == ["w"]


def test_a_gradient_that_cancels_is_no_fault():
    text = """g (float[batch, 3, 7] x) => (float[batch, 3, 7] y) {
        a = Add(x, idle)  y = InstanceNormalization(a, scale, bias)
    }"""
    model = parse(text, idle=(3, 1), scale=(3,), bias=(3,))
    assert_clean(onnx_ops.validate(model, gradients=True))


@pytest.mark.parametrize("node", ["Relu(x)", "Abs(x)", "Max(x, zeros)", "ReduceMax(x)"])
def test_inputs_on_a_kink_are_no_fault(node):
    zeros = np.zeros((4, 5), np.float32)
    model = parse(f"g (float[4, 5] x) => (float[] y) {{ y = {node} }}", zeros=zeros)
    report = onnx_ops.validate(onnx_ops.gradient(model, wrt=["x"]), {"x": zeros})
    assert report.ok and not found(report, "gradients", "skipped"), report


def test_a_fault_at_a_kink_is_still_found():
    model = onnx_ops.gradient(parse("g (float[20] x) => (float[20] y) { y = Relu(x) }"), wrt=["x"])
    scale_output(model.graph, "x_grad", 1.05)
    report = onnx_ops.validate(model, {"x": np.float32([0, 1] * 10)})
    assert [check.tensor for check in report.failures] == ["x"]


@pytest.mark.parametrize("name", ["warpctc", "warpctc_ragged"])
def test_norm_by_times_is_allowed_for(name):
    model = onnx_ops.export_op(name, grad=True, norm_by_times=True)
    assert_clean(onnx_ops.validate(model))
    scale_output(model.graph, "logits_grad", 1.05)
    assert {check.tensor for check in onnx_ops.validate(model).failures} == {"logits"}


@pytest.mark.parametrize("function", ["gru_unit", "gru_unit_grad"])
def test_a_changed_operator_body_is_named(function):
    model = onnx_ops.export_op("gru_unit", grad=True)
    (body,) = [f for f in model.functions if f.name == function]
    scale_output(body, body.output[0], 1.01)
    failures = found(onnx_ops.validate(model), "numpy", "failed")
    assert failures and all(f"onnx_ops.{function} " in check.node for check in failures)


def test_a_users_wrong_numpy_gradient():
    pytest.importorskip("onnxruntime_extensions")

    @onnx_ops.operator
    def validated_cube(x):
        return x**3

    try:
        for factor, ok in [(3, True), (3.1, False)]:
            validated_cube.gradient(lambda x, out_grad: factor * x**2 * out_grad)  # noqa: B023
            x = graph.input("x", np.float32, ["n"])
            model = graph.build([x], {"y": validated_cube(x)})
            assert onnx_ops.validate(model, gradients=True).ok == ok
    finally:
        del ops.OPERATORS["validated_cube"], ops.OPERATORS["validated_cube_grad"]


def test_a_gradient_that_cannot_be_built_fails():
    model = parse("g (float[4, 4] x) => (float[4, 4] y) { y = com.microsoft.Inverse(x) }")
    (failure,) = onnx_ops.validate(model, gradients=True).failures
    assert failure.name == "gradients" and "Inverse" in failure.message


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *"crnn deepspeech2 conformer unet minilm resnet50 wav2vec2 whisper_encoder".split(),
        pytest.param("ppocrv4_det", marks=pytest.mark.large),
    ],
)
def test_no_false_alarm_on_a_real_model(corpus_model, name):
    assert_clean(onnx_ops.validate(corpus_model(name), gradients=True, timeout=600))


@pytest.mark.slow
def test_one_scalar_of_the_ocr_model(corpus_model):
    """Its 222 tensors are all right but one, and only that is named."""
    model = onnx_ops.gradient(corpus_model("ppocrv4_rec"), loss="ctc")
    shapes = onnx_ops.parameters(corpus_model("ppocrv4_rec"))
    name = [name for name, shape in shapes.items() if shape == (1,)][60]
    scale_output(model.graph, f"{name}_grad", 1.05)
    sizes = {"p2o.DynamicDimension.0": 1, "x.2": 48, "p2o.DynamicDimension.1": 40}
    report = onnx_ops.validate(model, dims=sizes | {"label_length": 2})
    assert {check.tensor for check in report.checks if check.status != "passed"} == {name}, report
