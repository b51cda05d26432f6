import itertools

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from graphs import recogniser, toy_data
from onnx_ops import InputError, append_decoder, ops
from tests.ops.helpers import run_model

X = np.random.default_rng(0).normal(size=(3, 7, 4)).astype(np.float32)


def softmax_model(axes, others=""):
    return onnx.parser.parse_model(f"""
        <ir_version: 7, opset_import: ["" : 12], metadata_props: ["character": "abc"]>
        m (float[{axes}, 4] x) => (float[{axes}, 4] y {others}) {{
            y = Softmax<axis = 2>(x)
            tokens = Identity(x)
            extra = Neg(x)
        }}""")


def spelt(found):
    pairs = zip(found["tokens"], found["token_lengths"], strict=True)
    return [row[:length].tolist() for row, length in pairs]


def best_paths(batch_first_scores, blank=0):
    paths = (scores.argmax(1) for scores in batch_first_scores)
    return [[c for c, _ in itertools.groupby(path) if c != blank] for path in paths]


@pytest.mark.parametrize(("axes", "x"), [("batch, time", X), ("time, batch", X.swapaxes(0, 1))])
def test_both_layouts_decode_alike(axes, x):
    greedy = append_decoder(softmax_model(axes), blank=3)
    assert spelt(run_model(greedy, {"x": x})) == best_paths(X, blank=3)
    found = run_model(greedy, {"x": x, "logits_lengths": [7, 2, 0]})
    assert spelt(found) == best_paths([X[0], X[1, :2], X[2, :0]], blank=3)

    found = run_model(append_decoder(softmax_model(axes), beam_width=4), {"x": x})
    inputs = {"logits": X.swapaxes(0, 1), "logits_lengths": [7] * 3}
    for name, expected in ops.ctc_beam_search.reference(inputs, beam_width=4).items():
        assert_allclose(found[name], expected[:, 0], rtol=1e-5, strict=True)


def test_an_unclear_layout_is_asked_for():
    with pytest.raises(InputError, match="batch-first or time-first"):
        append_decoder(softmax_model("p, q"))
    model = append_decoder(softmax_model("p, q"), layout="batch-first")
    assert spelt(run_model(model, {"x": X})) == best_paths(X)


def test_other_outputs_and_metadata_stay():
    model = append_decoder(softmax_model("batch, time", ", float[batch, time, 4] extra"))
    assert [output.name for output in model.graph.output] == ["tokens", "token_lengths", "extra"]
    assert {entry.key: entry.value for entry in model.metadata_props} == {"character": "abc"}
    assert_array_equal(run_model(model, {"x": X})["extra"], -X)
    with pytest.raises(InputError, match="'tokens'"):
        append_decoder(softmax_model("batch, time", ", float[batch, time, 4] tokens"))


def test_the_model_may_count_its_own_frames():
    batch, model = toy_data.utterances(np.random.default_rng(0), 3), recogniser.model()
    feeds = {name: batch[name] for name in ("features", "offsets")}
    log_probs, counts = run_model(model, feeds).values()
    decoder = append_decoder(model, layout="time-first", logits_lengths="frame_counts")
    expected = best_paths(log_probs[:count, b] for b, count in enumerate(counts))
    assert spelt(run_model(decoder, feeds)) == expected


@pytest.mark.parametrize(("name", "batch_axis"), [("ppocrv4_rec", 0), ("crnn", 1)])
def test_real_recognisers(corpus_model, name, batch_axis):
    model = onnx.load(corpus_model(name))
    with np.load(corpus_model(name).with_name("case.npz")) as case:
        feeds = {x.name: case[f"in/{x.name}"] for x in model.graph.input}
    (scores,) = run_model(model, feeds).values()
    found = run_model(append_decoder(model), feeds)
    assert spelt(found) == best_paths(scores.swapaxes(0, batch_axis))
