from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_ops
from tests.training.models import noise, run, stored
from tests.validation.models import decoder, network, parse

X = noise(0, 5, 4)


def test_outputs_and_inner_values_are_saved(cli):
    np.savez("in.npz", x=X.astype(np.float64), labels=np.arange(5))
    done = cli("run", "model.onnx", "--inputs", "in.npz", "--tensor", "hidden", "-o", "out.npz")
    assert (done.status, done.err) == (0, "") and "without labels" in done.out
    saved, weights = np.load("out.npz"), stored(network())
    np.testing.assert_allclose(saved["y"], run(network(), {"x": X})["y"], atol=1e-5)
    hidden = np.tanh(X @ weights["w1"] + weights["b1"])
    np.testing.assert_allclose(saved["hidden"], hidden, atol=1e-5)


def test_inputs_are_generated_at_chosen_sizes(cli):
    done = cli("run", "model.onnx", "--dim", "batch=7")
    assert "generated x[7,4]" in done.out and "[7, 3]" in done.out


def test_a_decoder_gets_a_first_prompt(cli):
    onnx_ops.save(decoder(), "decoder.onnx")
    assert "past_key_values.0.key[2,1,0,16]" in cli("run", "decoder.onnx").out


def test_sequences_text_and_awkward_names_need_no_pickle(cli):
    model = parse("""g (float[5, 4] x) => (seq(float[1, 4]) parts, string[5, 4] file) {
        parts = SplitToSequence(x)  file = Cast<to = 8>(x)
    }""")
    onnx.save(model, "odd.onnx")
    np.savez("in.npz", x=X)
    assert cli("run", "odd.onnx", "--inputs", "in.npz", "-o", "out.npz").status == 0
    saved = np.load("out.npz")
    np.testing.assert_array_equal(saved["parts/3"], X[3:4])
    np.testing.assert_allclose(saved["file"].astype(float), X, rtol=1e-5)


def test_a_zip_map_becomes_a_matrix(cli):
    model = parse("""g (float[5, 4] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 5, 7, 9]>(x)
    }""")
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    model.graph.output[0].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField(
        "shape"
    )
    onnx.save(model, "zipped.onnx")
    np.savez("in.npz", x=X)
    assert cli("run", "zipped.onnx", "--inputs", "in.npz", "-o", "out.npz").status == 0
    np.testing.assert_array_equal(np.load("out.npz")["y"], X)
    assert np.load("out.npz")["y/keys"].tolist() == [3, 5, 7, 9]
    assert cli("compare", "zipped.onnx", "zipped.onnx").status == 0
    assert "sequence" in cli("inspect", "zipped.onnx").out


@pytest.mark.parametrize("command", ["run .", "inspect .", "compare . model.onnx"])
def test_a_folder_stands_for_its_model(cli, command):
    assert cli(*command.split()).status == 0


def test_nan_is_counted(cli):
    onnx.save(parse("g (float[5, 4] x) => (float[5, 4] y) { y = Sqrt(x) }"), "root.onnx")
    np.savez("in.npz", x=X)
    assert f"{(X < 0).sum()} NaN or infinite" in cli("run", "root.onnx", "--inputs", "in.npz").out


@pytest.mark.parametrize(
    ("arrays", "extra", "message"),
    [
        ({"X": X, "labels": X}, [], "no input 'X'"),
        ({"x": X[:, :3]}, [], "must have the shape"),
        ({"x": X}, ["--tensor", "hiden"], "'hidden'"),
        ({"x": X}, ["--dim", "batch=2"], "only for generated inputs"),
        ({"x": X}, ["-o", "in.npz"], "overwrite"),
        ({"x": X}, ["-o", "model.onnx"], "overwrite"),
    ],
)
def test_bad_arguments_get_a_message_and_lose_nothing(cli, arrays, extra, message):
    np.savez("in.npz", **arrays)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    done = cli("run", "model.onnx", "--inputs", "in.npz", *extra)
    assert done.status == 2 and message in done.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
