"""Where external data may lie, and files that are not ONNX."""

import gzip

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnx_ops
from tests.reading.models import assert_same_outputs, noise, parse, run

FEEDS = {"x": noise(2, 40)}
ENTRY_POINTS = [
    onnx_ops.gradient,
    onnx_ops.session,
    onnx_ops.validate,
    lambda path: onnx_ops.Trainer(path, loss="mse", threads=1),
]


def layer():
    return parse("g (float[n,40] x) => (float[n,30] y) { y = MatMul(x, w) }", w=noise(40, 30))


@pytest.fixture
def cache(tmp_path):
    """The Hugging Face cache: a folder of links to files that are named by their hashes."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/revision/onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    onnx.save(layer(), blobs / "a", save_as_external_data=True, location="model.onnx_data")
    (blobs / "model.onnx_data").rename(blobs / "b")
    (snapshot / "model.onnx").symlink_to("../../../blobs/a")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/b")
    return snapshot / "model.onnx"


def assert_usable(path, tmp_path):
    expected, cotangent = {"y": FEEDS["x"] @ noise(40, 30)}, noise(2, 30)
    for model in (path, onnx_ops.graph.load(path)):
        results = run(onnx_ops.gradient(model), FEEDS | {"y_grad": cotangent})
        assert_same_outputs(results, expected | {"w_grad": FEEDS["x"].T @ cotangent})
        onnx_ops.Trainer(model, loss="mse", threads=1).save(tmp_path / "saved.onnx")
        assert_same_outputs(run(tmp_path / "saved.onnx", FEEDS), expected)
        assert_same_outputs({"y": onnx_ops.session(model).run(None, FEEDS)[0]}, expected)
    assert onnx_ops.validate(path, gradients=True).ok


def test_links_into_one_folder(cache, tmp_path):
    assert_usable(cache, tmp_path)


def test_a_link_to_the_model_alone(tmp_path):
    (tmp_path / "real").mkdir()
    onnx.save(layer(), tmp_path / "real/m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "links").mkdir()
    (link := tmp_path / "links/latest.onnx").symlink_to("../real/m.onnx")
    assert_usable(link, tmp_path)


@pytest.mark.parametrize("use", ENTRY_POINTS)
def test_data_anywhere_else_is_refused(use, cache, tmp_path):
    (tmp_path / "blobs/b").rename(tmp_path / "elsewhere")
    (tmp_path / "blobs/b").symlink_to("../elsewhere")
    with pytest.raises(onnx_ops.InputError, match=r"'model\.onnx_data' lies outside"):
        use(cache)


def test_data_links_need_the_model_to_link_there_too(cache, tmp_path):
    cache.unlink()
    (tmp_path / "blobs/a").rename(cache)
    with pytest.raises(onnx_ops.InputError, match="lies outside"):
        onnx_ops.gradient(cache)


@pytest.mark.parametrize("use", ENTRY_POINTS)
def test_other_formats_are_named(use, tmp_path):
    (packed := tmp_path / "m.onnx.gz").write_bytes(gzip.compress(layer().SerializeToString()))
    with pytest.raises(onnx_ops.InputError, match=r"compressed with gzip.*gunzip"):
        use(packed)
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 4
    ort.InferenceSession(layer().SerializeToString(), options)
    with pytest.raises(onnx_ops.InputError, match=r"onnxruntime's own \.ort format"):
        use(tmp_path / "m.ort")


def test_a_producer_whose_name_looks_like_the_ort_mark(tmp_path):
    model = layer()
    model.producer_name = "ORTModule"
    onnx.save(model, tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").read_bytes()[4:8] == b"ORTM"
    assert np.prod(onnx_ops.parameters(tmp_path / "m.onnx")["w"]) == 1200
