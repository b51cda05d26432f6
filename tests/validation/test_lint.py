"""Faults that are reported together, what is unused, spare arrays, and progress."""

import numpy as np
import pytest

from onnx_ops import InputError, validate
from onnx_ops.cli import common
from tests.cli.conftest import cli as cli
from tests.validation.models import assert_clean, found, network, parse

X = np.ones((2, 4), np.float32)


def test_dead_nodes_and_unused_inputs_are_warnings():
    text = """g (float[2, 4] x, float[2] spare, bool flag) => (float[2, 4] y) {
        [lost] a = Neg(spare)  b = Relu(x)
        y = If(flag) <
            then_branch = yes () => (float[2, 4] u) { u = Sin(b)  [inner] w = Cos(x) },
            else_branch = no () => (float[2, 4] v) { v = Mul(x, used) }>
    }"""
    report = validate(parse(text, used=(4,), idle=(4,)))
    nodes, inputs, stored = (check.message for check in found(report, "unused", "warning"))
    assert report.ok and "'lost'" in nodes and "'inner'" in nodes and "Relu" not in nodes
    assert inputs.endswith("input 'spare'") and stored.endswith("tensor 'idle'")


def test_independent_faults_of_the_structure_come_together():
    text = """g (float[2, 4] x) => (float[2, 4] y) {
        a = Rleu(x)  b = Softmax<axes = 1>(x)  c = Add(a, nowhere)  y = Add(b, c)
    }"""
    with pytest.raises(InputError, match=r"(?s)3 faults.*Rleu.*axes.*nowhere"):
        validate(parse(text))


@pytest.mark.parametrize(("sizes", "check"), [("2, 4", "load"), ("n, m", "run")])
def test_independent_nodes_that_fail_come_together(sizes, check):
    text = f"""g (float[{sizes}] x) => (float[] y) {{
        [product] a = MatMul(x, w)  [sum] b = Add(x, v)  [fine] c = ReduceSum(x)
        [behind] d = Add(a, b)  y = Add(d, c)
    }}"""
    report = validate(parse(text, w=(5, 3), v=(3,)), {"x": X})
    assert {(x.name, x.node) for x in report.failures} == {
        (check, "MatMul 'product'"),
        (check, "Add 'sum'"),
    }


def test_spare_arrays_are_no_error():
    report = validate(network(), {"x": X, "labels": np.arange(2)}, gradients=True)
    assert_clean(report)
    assert "'labels'" in found(report, "arrays", "passed")[0].message


def test_an_array_that_nearly_names_an_optional_input_is_a_warning():
    model = parse(
        "g (float[2, 4] x, float[4] scale) => (float[2, 4] y) { y = Mul(x, scale) }", scale=(4,)
    )
    (warning,) = found(validate(model, {"x": X, "Scale": X[0]}), "arrays", "warning")
    assert "'scale'" in warning.message


def test_only_a_long_run_logs_its_progress(cli, monkeypatch):
    assert cli("validate", "model.onnx").err == ""
    monkeypatch.setattr(common, "_SECONDS_OF_SILENCE", 0)
    done = cli("validate", "model.onnx", "--gradients", "--json")
    assert "model.onnx: measuring 5 gradients" in done.err and done.out.startswith("{")
