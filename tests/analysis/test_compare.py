import json

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import InputError, compare
from tests.quantised.converted import batch
from tests.training.models import noise, run, stored
from tests.validation.models import network, parse, scale_output

X = {"x": noise(0, 6, 4)}


def changed(name, factor):
    model = network()
    (tensor,) = (x for x in model.graph.initializer if x.name == name)
    tensor.raw_data = (stored(model)[name] * np.float32(factor)).tobytes()
    return model


def test_a_model_equals_itself(cli):
    done = cli("compare", "model.onnx", "model.onnx", "--tolerance", "0")
    assert done.status == 0 and "ok: every output" in done.out


def test_the_figures_are_those_of_the_outputs():
    a, b = (run(model, X)["y"] for model in (network(), changed("b1", -1)))
    (found,) = compare(network(), changed("b1", -1), X).outputs
    assert found.largest == pytest.approx(np.abs(a - b).max(), 1e-4)
    assert found.error == pytest.approx(found.largest / np.abs(a).max(), 1e-4)
    assert found.cosine == pytest.approx(
        np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b), 1e-4
    )
    assert found.agreement == np.mean(a.argmax(1) == b.argmax(1)) < 1


@pytest.mark.parametrize(("weight", "tensor"), [("w1", "a"), ("b1", "b"), ("w2", "y")])
def test_the_changed_layer_drifts_first(cli, weight, tensor):
    onnx_ops.save(changed(weight, 1.05), "other.onnx")
    done = cli("compare", "model.onnx", "other.onnx", "--json")
    first = json.loads(done.out)["layers"][0]
    assert (done.status, first["tensor"], first["input_error"]) == (1, tensor, 0)
    assert "The first layers that drift" in cli("compare", "model.onnx", "other.onnx").out
    assert cli("compare", "model.onnx", "other.onnx", "--tolerance", "0.5").status == 0


def test_nan_fails_at_any_tolerance_and_is_valid_json(cli):
    scale_output((model := network()).graph, "y", np.nan)
    onnx.save(model, "nan.onnx")
    done = cli("compare", "model.onnx", "nan.onnx", "--tolerance", "1e9", "--json")
    (output,) = json.loads(done.out, parse_constant=pytest.fail)["outputs"]
    assert done.status == 1 and "NaN" in output["fault"]


def test_other_names_are_paired_by_position():
    a = parse("g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }")
    b = parse("g (float[n, 4] u) => (float[n, 4] v) { v = Relu(u) }")
    result = compare(a, b)
    assert result.ok and "the output 'y' is taken to be 'v'" in result.notes


def test_a_missing_output_or_another_shape_fails():
    a = parse("g (float[6, 4] x) => (float[6, 4] y, float[6, 4] z) { y = Relu(x)  z = Neg(x) }")
    b = parse("g (float[6, 4] x) => (float[4, 6] y) { y = Transpose(x) }")
    result = compare(a, b, X)
    assert not result and "the shape [4, 6]" in result.outputs[0].fault
    assert result.outputs[1].fault == "the second model lacks it"


@pytest.mark.parametrize("form", ["4 bits", "float16 throughout", "dynamic", "QDQ", "QLinear"])
def test_a_converted_file_drifts_a_little_from_its_first_converted_layer(converted, form):
    """A quantiser whose range stands in for a Relu is no large error of the Conv before it."""
    result = compare(converted("float32"), converted(form), batch(), tolerance=1e-5)
    assert not result.ok and result.outputs[0].cosine > 0.98
    assert result.layers[0].tensor in (["e"] if form == "4 bits" else ["a", "b"])
    assert max(layer.error for layer in result.layers) < (0.2 if form == "4 bits" else 0.05)


def test_bad_input_names_the_file(cli):
    onnx.save(parse("g (float[n, 9] x) => (float[n, 9] y) { y = Relu(x) }"), "wide.onnx")
    done = cli("compare", "model.onnx", "wide.onnx")
    assert done.status == 2 and "wide.onnx" in done.err and "must have the shape" in done.err
    with pytest.raises(InputError, match="tolerance"):
        compare(network(), network(), tolerance=float("nan"))
