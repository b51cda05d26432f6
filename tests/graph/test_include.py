"""An included model keeps its inner values, its metadata, and what trains in it."""

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import GraphError, graph
from tests.training.models import noise, parse, run, stored, two_layers

X = noise(0, 6, 4)


def features(name="x"):
    return graph.input(name, np.float32, ["batch", 4])


def test_inner_values_weights_and_inputs_are_found_by_the_files_names():
    part = graph.include(two_layers(), {"x": 2 * (x := features())}, prefix="part.")
    assert list(part) == ["y"]
    assert "hidden" in part and "part.hidden" not in part and part.get("absent") is None
    names = {"a": "hidden", "b": "head.bias", "c": "x"}
    results = run(graph.build([x], {key: part[name] for key, name in names.items()}), {"x": X})
    w = stored(two_layers())
    hidden = np.tanh(2 * X @ w["body.weight"] + w["body.bias"])
    np.testing.assert_allclose(results["a"], hidden, atol=1e-6)
    np.testing.assert_equal([results["b"], results["c"]], [w["head.bias"], 2 * X])


def test_calling_the_result_shares_the_weights():
    first = graph.include(two_layers(), {"x": (x := features())}, prefix="tower.")
    second = first(x=(other := features("other")))
    model = graph.build([x, other], {"y": first["y"] + second["y"]})
    assert set(onnx_ops.parameters(model)) == {f"tower.{n}" for n in stored(two_layers())}
    g, alone = noise(1, 6, 3), onnx_ops.gradient(two_layers())
    results = run(onnx_ops.gradient(model), {"x": X, "other": X**2, "y_grad": g})
    each = [run(alone, {"x": x, "y_grad": g}) for x in (X, X**2)]
    for name in stored(two_layers()):
        total = sum(found[f"{name}_grad"] for found in each)
        np.testing.assert_allclose(results[f"tower.{name}_grad"], total, atol=1e-5)


def test_a_model_may_feed_itself_and_inputs_left_out_stay():
    model = parse("g (float[n] a, float[n] b) => (float[n] y) { p = Mul(a, a) y = Add(p, b) }")
    a, b, c = (graph.input(name, np.float32, ["n"]) for name in "abc")
    once = graph.include(model, {"a": a, "b": b})
    twice = once({"a": once["y"]})
    outputs = {"once": once["y"], "twice": twice["y"], "third": twice(b=c)["y"], "p": twice["p"]}
    feeds = {name: np.float32([value]) for name, value in {"a": 2, "b": 3, "c": 5}.items()}
    results = run(graph.build([a, b, c], outputs), feeds)
    assert {k: x.item() for k, x in results.items()} == {
        "once": 7,
        "twice": 52,
        "third": 54,
        "p": 49,
    }


def test_a_second_call_may_have_other_sizes_than_the_first():
    model = parse("""g (float[n] x) => (float y) {
        size = Size(x)  count = Cast<to = 1>(size)  sum = ReduceSum<keepdims = 0>(x)
        y = Div(sum, count) }""")
    a, b = graph.input("a", np.float32, [2]), graph.input("b", np.float32, [4])
    first = graph.include(model, {"x": a})
    model = graph.build([a, b], {"of_a": first["y"], "of_b": first(x=b)["y"]})
    results = run(model, {"a": np.float32([1, 3]), "b": np.float32([1, 2, 3, 6])})
    assert (results["of_a"], results["of_b"]) == (2, 3)


def test_metadata_is_kept_and_a_disagreement_gets_the_prefix():
    other, x = two_layers(), features()
    onnx.helper.set_model_props(other, {"labels": "others", "author": "someone"})
    a = graph.include(onnx_ops.gradient(two_layers()), {"x": x, "y_grad": x[:, :3]}, prefix="a.")
    b = graph.include(other, {"x": x}, prefix="b.")
    model = graph.build([x], {"y": a["y"] + b["y"]}, metadata={"author": "me"})
    expected = {"labels": '["a", "b", "c"]', "b.labels": "others", "author": "me"}
    assert {entry.key: entry.value for entry in model.metadata_props} == expected


def with_buffers():
    """A Constant node with a generated name, and BatchNorm's statistics, do not train."""
    return parse(
        """g (float[batch, 4] x) => (float[batch, 4] y) {
            "/Constant_output_0" = Constant<value = float[4] {0.3, 0.7, 1.5, 2.5}>()
            scaled = Mul(x, "/Constant_output_0")
            h = MatMul(scaled, w)
            y = BatchNormalization(h, s, b, m, v)
        }""",
        producer="pytorch",
        w=noise(0, 4, 4), s=noise(1, 4), b=noise(2, 4), m=noise(3, 4), v=noise(4, 4) ** 2 + 1,
    )  # fmt: skip


def test_frozen_buffers_stay_frozen_through_prefixes_gradients_training_and_saving(tmp_path):
    model, prefix, path = with_buffers(), "", tmp_path / "model.onnx"
    assert set(onnx_ops.parameters(model)) == set("wsb")
    for outer in ("inner.", "outer."):
        part = graph.include(model, {"x": (x := features())}, prefix=outer)
        onnx_ops.save(graph.build([x], {"y": part["y"]}), model := path)
        prefix = outer + prefix
        weights = {prefix + name for name in "wsb"}
        assert set(onnx_ops.parameters(model)) == weights
    assert set(onnx_ops.parameters(onnx_ops.gradient(model))) == weights
    before, trainer = stored(onnx.load(path)), onnx_ops.Trainer(path, loss="mse", threads=1)
    trainer.step({"x": X, "targets": X})
    trainer.save(path)
    assert set(onnx_ops.parameters(path)) == weights
    assert {n for n, x in stored(onnx.load(path)).items() if (x != before[n]).any()} == weights


@pytest.mark.parametrize(
    ("inputs", "message"),
    [(lambda x: x, "is a dict of tensors"), (lambda x: [x], "is a dict"), (lambda x: {}, "'x'")],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(GraphError, match=message):
        graph.include(two_layers(), inputs(features()))


@pytest.mark.parametrize("value", ['value_string = "é"', 'value_strings = ["é", "ab"]'])
def test_text_that_is_not_ascii_is_read(value):
    shape = "[2]" if "[" in value else ""
    model = parse(f"g () => (string{shape} y) {{ c = Constant<{value}>() y = Identity(c) }}")
    found = graph.include(model, {})["c"].data.numpy()
    assert found.tolist() == (["é".encode(), b"ab"] if shape else "é".encode())
