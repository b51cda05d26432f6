import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import InputError, graph
from onnx_ops.graph import op

RNG = np.random.default_rng(0)
FRAMES = RNG.standard_normal((2, 5, 4)).astype(np.float32)


def recogniser(classes=5, metadata="a\n\u3000\nc\n"):
    """It has as many frames as classes."""
    x = graph.input("x", np.float32, ["n", 5, 4])
    shapes = {"w": (classes, 4), "b": (classes,)}
    w, b = (graph.weight(k, RNG.standard_normal(s).astype(np.float32)) for k, s in shapes.items())
    scores = op.Gemm(x.reshape(-1, 4), w, b, transB=1).reshape(-1, 5, classes)
    return graph.build([x], {"y": scores}, metadata={"character": metadata} if metadata else None)


def run(model, x=FRAMES):
    return onnx_ops.session(model).run(None, {"x": x})[0]


@pytest.mark.parametrize("space", [True, False])
def test_each_character_keeps_its_scores(space):
    model = recogniser(4 + space)
    grown = onnx_ops.set_characters(model, ["c", "é", "a", "\u3000", "ß"])
    onnx.checker.check_model(grown, full_check=True)
    before, after = run(model), run(grown)
    assert after.shape == (2, 5, 6 + space)
    np.testing.assert_allclose(after[..., [0, 3, 4, 1, 6][: 4 + space]], before, atol=1e-6)
    assert (after[..., [2, 5]].max(-1) < before.max(-1)).all()
    assert {x.key: x.value for x in grown.metadata_props}["character"] == "c\né\na\n\u3000\nß"


@pytest.mark.parametrize(
    ("model", "characters", "message"),
    [
        (recogniser(metadata=None), "abc", "lists no characters"),
        (recogniser(9), "abc", "3 characters, but the model 9 classes"),
        (recogniser(), ["a", "\n"], "cannot be a row"),
    ],
)
def test_bad_dictionaries_get_a_message(model, characters, message):
    with pytest.raises(InputError, match=message):
        onnx_ops.set_characters(model, characters)


@pytest.mark.slow
def test_ppocr_reads_as_before(corpus_model):
    path = corpus_model("ppocrv4_rec")
    characters = graph.load(path).metadata_props["character"].rstrip("\n").split("\n")
    grown = onnx_ops.set_characters(path, [*characters, "☃"])
    x = RNG.standard_normal((1, 3, 48, 96)).astype(np.float32)
    np.testing.assert_allclose(np.delete(run(grown, x), -2, -1), run(path, x), atol=1e-3)
