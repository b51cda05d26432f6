import json

import onnx
import pytest

import onnx_ops
from tests.validation.models import decoder, network, parse


def inspected(cli, path):
    done = cli("inspect", path, "--json")
    assert done.status == 0
    return json.loads(done.out)


def test_a_plain_model(cli):
    found = inspected(cli, "model.onnx")
    assert [(x["name"], x["shape"]) for x in found["inputs"]] == [("x", ["batch", 4])]
    assert found["operators"] == {"MatMul": 1, "Add": 1, "Tanh": 1, "Gemm": 1}
    assert found["storage"] == [{"type": "float32", "tensors": 4, "elements": 403, "bytes": 1612}]
    assert [found["training"][key] for key in ("weights", "elements", "layers")] == [4, 403, 2]
    assert "Nothing blocks the gradient of 'y'" in cli("inspect", "model.onnx").out


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("4 bits", "4-bit weights in blocks of 16"),
        ("NF4", "NF4 weights"),
        ("dynamic", "a dynamic range"),
        ("QDQ", "int8 weights"),
        ("QLinear", "integer arithmetic (QLinearConv)"),
        ("float16", "float16"),
    ],
)
def test_quantisation_is_named_and_blocks_nothing(cli, converted, form, words):
    printed = cli("inspect", converted(form)).out
    assert words in printed and "LoRA can adapt: 5 layers" in printed
    assert "Nothing blocks" in printed


def test_a_blocker_is_named_with_the_weights_behind_it(cli):
    text = """g (float[n, 4] x) => (float[n, 4] y) <float[n, 4] b> {
        a = MatMul(x, early)  [mystery] b = local.Mystery(a)  y = MatMul(b, late)
    }"""
    onnx.save(parse(text, early=(4, 4), late=(4, 4)), "blocked.onnx")
    training = inspected(cli, "blocked.onnx")["training"]
    assert training["blocked_weights"] == training["blocked_layers"] == ["early"]
    assert "mystery" in training["blockers"][0]["node"]
    assert "Blocked, for the gradient of 'y': 1 weights" in cli("inspect", "blocked.onnx").out


def test_a_model_without_floats_says_why_it_cannot_train(cli):
    onnx.save(parse("g (int64[n] x) => (int64[n] y) { y = Neg(x) }"), "whole.onnx")
    done = cli("inspect", "whole.onnx")
    assert done.status == 0 and "It cannot train" in done.out


def test_a_decoder(cli):
    onnx_ops.save(decoder(), "decoder.onnx")
    assert inspected(cli, "decoder.onnx")["operators"]["com.microsoft.GroupQueryAttention"] == 1


def test_metadata_stays_text(cli):
    onnx.helper.set_model_props(model := network(), {"note": "\x1b[2J[bold]" + "long " * 99})
    onnx.save(model, "noted.onnx")
    printed = cli("inspect", "noted.onnx").out
    assert "\\x1b[2J[bold]" in printed and "\x1b" not in printed and printed.count("long") < 20
