"""Surgery on quantised, half-precision and real files."""

import numpy as np
import onnx
import pytest

import onnx_ops
from tests.quantised.converted import FORMS, batch, convert, network
from tests.surgery.test_characters import FRAMES, recogniser
from tests.training.models import run, stored


@pytest.mark.parametrize("form", ["4 bits", "float16 throughout", "dynamic", "QDQ", "QLinear"])
def test_a_converted_files_batch_is_freed(form, tmp_path):
    model = onnx.load(convert(form, tmp_path, network()))
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    x = batch(size=3)["x"].astype(np.float16 if "float16" in form else np.float32)
    expected = np.concatenate([run(model, {"x": one[None]})["y"] for one in x])
    if form == "dynamic":  # its quantisers take their range from the whole batch
        with pytest.raises(onnx_ops.InputError, match="affect each other"):
            onnx_ops.free_batch(model)
    else:
        found = run(onnx_ops.free_batch(model), {"x": x})["y"]
        np.testing.assert_allclose(found, expected, atol=2e-3)


def test_a_half_precision_recogniser_grows(tmp_path):
    path = convert("float16", tmp_path, recogniser())
    grown = onnx_ops.set_characters(path, ["a", "\u3000", "c", "é"])
    assert stored(grown)["w"].dtype == np.float16
    before, after = (run(model, {"x": FRAMES})["y"] for model in (path, grown))
    np.testing.assert_allclose(np.delete(after, 4, -1), before, atol=1e-6)


def test_a_quantised_recogniser_grows_once_it_is_dequantised(tmp_path):
    onnx.save(recogniser(), source := tmp_path / "float.onnx")
    FORMS["dynamic"](source, path := tmp_path / "model.onnx")
    with pytest.raises(onnx_ops.InputError, match=r"quantised.*dequantize"):
        onnx_ops.set_characters(path, "abcd")
    grown = onnx_ops.set_characters(onnx_ops.dequantize(path), ["a", "\u3000", "c", "é"])
    after = run(grown, {"x": FRAMES})["y"]
    np.testing.assert_allclose(np.delete(after, 4, -1), run(source, {"x": FRAMES})["y"], atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppocrv4_rec", "minilm", "resnet50"])
def test_a_real_model_learns_under_a_new_head(corpus_model, name):
    path = corpus_model(name)
    model, case = onnx_ops.replace_head(path, 2), np.load(path.with_name("case.npz"))
    feeds = {x.name: case[f"in/{x.name}"] for x in model.graph.input}
    labels = np.arange(len(run(model, feeds)["logits"])) % 2
    trainer = onnx_ops.Trainer(model, loss="cross-entropy", wrt="head.*", lr=1e-3, threads=1)
    losses = [trainer.step(feeds | {"labels": labels}) for _ in range(4)]
    assert losses[-1] < losses[0]
