"""Quantised and half-precision files raise no false alarm, and their broken rules are caught."""

from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import onnx_ops
from onnx_ops import validate
from onnx_ops.autodiff.registry import RULES
from onnx_ops.graph.levels import spread
from onnx_ops.graph.reading import grouped_attention, quantised, quantised_weights
from onnx_ops.validation.reference import Evaluator
from onnx_ops.validation.reference.kernels import KERNELS
from tests.quantised.conftest import converted as converted
from tests.quantised.converted import ACTIVATIONS, FORMS, batch
from tests.quantised.single_nodes import model_of, node
from tests.training.models import noise, run
from tests.validation.models import assert_clean, decoder, found, parse, scale_output
from tests.validation.test_gradient_check import scaled

# The files were calibrated on smaller values, so their quantisers clip some of these.
X = {"x": 2 * batch(1, 3)["x"]}


def spoilt(report):
    return {check.tensor for check in found(report, "gradients", "failed")}


def break_rule(monkeypatch, op_type, broken, domain=""):
    true = RULES[domain, op_type]
    rule = replace(true, function=lambda node, g: broken(true.function, node, g))
    monkeypatch.setitem(RULES, (domain, op_type), rule)


@pytest.mark.parametrize("form", FORMS)
def test_no_false_alarm(converted, form):
    report = validate(converted(form), X, gradients=True)
    assert_clean(report, "structure")  # the float16 converter leaves its nodes out of order
    (check,) = found(report, "gradients", "passed")
    assert ("straight through" in check.message) == (form in ACTIVATIONS)


@pytest.mark.parametrize("form", ["4 bits in float16", "float16 throughout", *ACTIVATIONS])
def test_a_gradient_that_is_off_by_one_percent_is_caught(converted, form):
    model = onnx_ops.gradient(converted(form), wrt="x")
    scale_output(model.graph, "x_grad", 1.01)
    assert spoilt(validate(model, X)) == {"x"}


def ignoring_the_range(true, node, g):
    return g / spread(node, node.operands[1])


@pytest.mark.parametrize(
    ("form", "operator", "broken"),
    [
        ("QDQ", "QuantizeLinear", ignoring_the_range),
        ("QLinear", "QuantizeLinear", ignoring_the_range),
        ("QDQ", "QuantizeLinear", scaled(0, 0)),
        ("QDQ by channel", "DequantizeLinear", lambda true, node, g: g * node.operands[1].max()),
        ("dynamic", "DynamicQuantizeLinear", scaled(0, 255 / 256)),
        ("4 bits", "com.microsoft.MatMulNBits", lambda true, node, g: true(node, g) * 1.01),
        ("NF4", "com.microsoft.MatMulBnb4", lambda true, node, g: true(node, g) * 1.01),
    ],
)
def test_a_broken_rule_is_caught(converted, monkeypatch, form, operator, broken):
    domain, _, op_type = operator.rpartition(".")
    break_rule(monkeypatch, op_type, broken, domain)
    assert spoilt(validate(converted(form), X, gradients=True))


def test_a_misread_weight_is_caught(converted, monkeypatch):
    monkeypatch.setitem(quantised_weights._BNB4_VALUES, 1, quantised_weights._BNB4_VALUES[0])
    assert "x" in spoilt(validate(converted("NF4"), X, gradients=True))


def test_a_misread_bias_is_caught_by_what_it_clips(converted, monkeypatch):
    monkeypatch.setattr(quantised, "_integer_bias", lambda node, index: None)
    assert spoilt(validate(converted("QLinear"), X, gradients=True)) == {"x"}


def test_a_decoder_on_generated_inputs(monkeypatch):
    assert_clean(validate(decoder(), gradients=True), "structure")
    true = grouped_attention._rotated
    monkeypatch.setattr(grouped_attention, "_rotated", lambda x, c, s, i: true(x, c, -s, i))
    assert "logits" in spoilt(validate(decoder(), gradients=True))


def test_a_kernel_that_is_two_levels_off_diverges(converted, monkeypatch):
    true = KERNELS["", "QLinearConv"]

    def lowered(shift, *inputs):
        return np.maximum(true(*inputs), shift) - shift

    for shift, failures in ((1, 0), (2, 1)):
        monkeypatch.setitem(KERNELS, ("", "QLinearConv"), partial(lowered, shift))
        assert len(found(validate(converted("QLinear"), X), "numpy", "failed")) == failures


def test_quantisers_in_a_loop_and_levels_in_wider_integers():
    text = """g (float[3, 4] x) => (float[3, 4] y) <float s = {0.02}, uint8 z = {100}> {
        y = Scan(x) <num_scan_inputs = 1, body = row (float[4] r) => (float[4] out) {
            levels = QuantizeLinear(r, s, z)  wide = Cast<to = 6>(levels)  twice = Add(wide, wide)
            real = DequantizeLinear(twice, s)  out = Sin(real)
        }>
    }"""
    model = onnx_ops.gradient(parse(text), wrt="x")
    assert_clean(validate(model, feeds := {"x": 3 * noise(0, 3, 4)}))
    scale_output(model.graph, "x_grad", 1.01)
    assert spoilt(validate(model, feeds)) == {"x"}


@pytest.mark.parametrize("dtype", [np.int16, ml_dtypes.int4, ml_dtypes.float8_e4m3fn])
def test_other_types_of_levels(dtype, monkeypatch):
    nodes = [node("QuantizeLinear", "x s z", "a"), node("DequantizeLinear", "a s z", "b")]
    feeds, stored = {"x": noise(0, 4, 6)}, {"s": np.float32(0.2), "z": np.zeros((), dtype)}
    model = model_of([*nodes, node("Sin", "b")], feeds, stored)
    assert_clean(validate(model, feeds, gradients=True), "structure")
    monkeypatch.setitem(KERNELS, ("", "Sin"), lambda call, x: np.cos(x))
    assert "Sin" in validate(model, feeds).failures[0].node  # found by a trace of every tensor


@pytest.mark.parametrize(
    ("dtype", "attrs", "shapes"),
    [
        (np.uint8, {"bits": 4}, [(5, 16), (5, 2), None]),
        (np.uint8, {"bits": 4}, [(5, 24), (5, 3), (5, 2)]),
        (np.uint8, {"bits": 8}, [(5, 40), (5, 3), (5, 3)]),
        (ml_dtypes.int4, {}, [(5, 32), (5, 2), None]),
        (ml_dtypes.uint4, {"quantize_axis": 0}, [(20, 4), (2, 4), (2, 4)]),
        (ml_dtypes.int4, {"quantize_axis": 0, "gather_axis": 1}, [(20, 6), (2, 6), (2, 6)]),
    ],
)
def test_the_reference_of_a_quantised_table(dtype, attrs, shapes):
    rng, top = np.random.default_rng(0), 256 if dtype == np.uint8 else 8
    stored = {"table": rng.integers(0, top, shapes[0]).astype(dtype), "s": noise(0, *shapes[1])}
    stored |= {"z": rng.integers(0, top, shapes[2]).astype(dtype)} if shapes[2] else {}
    inputs = "table ids s z" if shapes[2] else "table ids s"
    feeds = {"ids": np.array([[4, -1, 0]])}
    model = model_of(
        [node("ms.GatherBlockQuantized", inputs, block_size=16, **attrs)], feeds, stored
    )
    np.testing.assert_allclose(Evaluator(model).run(feeds)["y"], run(model, feeds)["y"], 1e-6)
