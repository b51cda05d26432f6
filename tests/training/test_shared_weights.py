"""Tensors that a file holds once but that are several, or twice but that are one."""

import warnings

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import graph
from onnx_ops.graph.reading.importer import import_model
from onnx_ops.graph.weights.tied import copies_apart
from tests.training.models import noise, parse, run, stored

pytestmark = pytest.mark.filterwarnings("error")
ONES, ZEROS, TABLE = np.ones(4, np.float32), np.zeros(4, np.float32), noise(0, 6, 4)
VECTORS = {"x": noise(1, 5, 4), "targets": noise(2, 5, 4)}
TOKENS = {"x": np.array([0, 2, 2]), "targets": noise(3, 3, 6)}


def trained(model, batch, **options):
    trainer = onnx_ops.Trainer(model, loss="mse", optimizer="sgd", lr=0.1, threads=1, **options)
    trainer.step(batch)
    saved = trainer.to_proto()
    onnx.checker.check_model(saved)
    np.testing.assert_allclose(
        run(saved, {"x": batch["x"]})["y"], trainer.predict(batch)["y"], atol=1e-5
    )
    return saved


def with_node_names(model, *names):
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    return model


def norms():
    text = """g (float[N,4] x) => (float[N,4] y) {
        "b.weight" = Identity("a.weight")
        "c.weight" = Identity("a.weight")
        a = LayerNormalization(x, "a.weight")
        mixed = MatMul(a, w)
        b = LayerNormalization(mixed, "b.weight")
        y = LayerNormalization(b, "c.weight")
    }"""
    return parse(text, producer="pytorch", w=noise(4, 4, 4), **{"a.weight": ONES})


@pytest.mark.parametrize(
    ("wrt", "added"),
    [("w", []), ("b.weight", ["b.weight"]), ("a.weight", ["b.weight", "c.weight"])],
)
def test_a_merged_tensor_gets_storage_only_when_it_or_its_holder_trains(wrt, added):
    saved = trained(model := norms(), VECTORS, wrt=wrt)
    before, after = stored(model), stored(saved)
    assert list(after) == [*before, *added]
    assert [n for n in after if not np.array_equal(after[n], before.get(n, ONES))] == [wrt]
    assert [*saved.graph.node] == [x for x in model.graph.node if x.output[0] not in added]


def test_save_writes_the_same_model_and_a_checkpoint_resumes_it(tmp_path):
    first, second = (onnx_ops.Trainer(norms(), loss="mse", threads=1) for _ in range(2))
    first.step(VECTORS)
    first.save(tmp_path / "m.onnx")
    first.save_checkpoint(tmp_path / "state")
    second.load_checkpoint(tmp_path / "state")
    assert onnx.load(tmp_path / "m.onnx") == first.to_proto() == second.to_proto()


def test_a_batch_norm_whose_scale_is_its_variance_trains_and_updates():
    text = """g (float[N,4] x) => (float[N,4] y) { y = BatchNormalization(x, s, b, b, s) }"""
    model = parse(text, s=ONES, b=ZEROS)
    assert list(onnx_ops.parameters(model)) == ["s", "b"]
    saved = trained(model, VECTORS, update_batch_norm=True)
    scale, _, mean, variance = map(stored(saved).get, saved.graph.node[0].input[1:])
    np.testing.assert_allclose(mean, 0.1 * VECTORS["x"].mean(0), atol=1e-6)
    np.testing.assert_allclose(variance, 0.9 + 0.1 * VECTORS["x"].var(0, ddof=1), atol=1e-6)
    assert not np.allclose(scale, 1) and not np.allclose(scale, variance)


TWO_NORMS = """g (float[N,4] x) => (float[N,4] y) {
    a = LayerNormalization(x, "a.weight")  y = LayerNormalization(a, "a.weight") }"""


def test_one_module_that_is_called_twice_stays_one():
    model = with_node_names(parse(TWO_NORMS, **{"a.weight": ONES}), "/a/Norm", "/a_1/Norm")
    assert list(onnx_ops.parameters(model)) == ["a.weight"]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [(["/a/Norm", "/b/Norm"], ["a.weight", "b.weight"]), (["", ""], ["a.weight"])],
)
def test_a_merge_without_a_record_is_reported(nodes, expected):
    model = with_node_names(parse(TWO_NORMS, **{"a.weight": ONES}), *nodes)
    with pytest.warns(UserWarning, match=f"does not settle.*'{expected[-1]}'"):
        assert list(onnx_ops.parameters(model)) == expected


def test_siamese_towers_share_their_fresh_bias():
    text = """g (float[N,4] x, float[N,4] z) => (float[N,4] y) {
        p = Gemm(x, w, b)  q = Gemm(z, w, b)  y = Sub(p, q) }"""
    assert list(onnx_ops.parameters(parse(text, w=noise(0, 4, 4), b=ZEROS))) == ["w", "b"]


def language_model(table=TABLE, head=None, name="onnx::MatMul_9"):
    text = f"""g (int64[N] x) => (float[N,6] y) {{
        e = Gather("e.weight", x)  y = MatMul(e, "{name}") }}"""
    tensors = {"e.weight": table, name: table.T if head is None else head}
    return parse(text, producer="pytorch", **tensors)


def gradients_of_both_places(cotangent):
    of_table = np.zeros_like(TABLE)
    np.add.at(of_table, TOKENS["x"], cotangent @ TABLE)
    return of_table, TABLE[TOKENS["x"]].T @ cotangent


@pytest.mark.parametrize("wrt", [None, "e.weight", "onnx::MatMul_9", "onnx::*"])
def test_a_tied_embedding_is_one_weight_in_both_places(wrt):
    error = TABLE[TOKENS["x"]] @ TABLE.T - TOKENS["targets"]
    of_table, of_head = gradients_of_both_places(2 * error / error.size)
    after = stored(trained(language_model(), TOKENS, wrt=wrt))
    np.testing.assert_allclose(after["e.weight"], TABLE - 0.1 * (of_table + of_head.T), atol=1e-6)
    np.testing.assert_array_equal(after["onnx::MatMul_9"], after["e.weight"].T)


def test_the_gradient_of_a_tied_weight_is_whole_and_that_of_its_copy_is_the_copys():
    feeds = {"x": TOKENS["x"], "y_grad": TOKENS["targets"]}
    of_table, of_head = gradients_of_both_places(TOKENS["targets"])
    whole = run(onnx_ops.gradient(language_model()), feeds)
    assert list(whole) == ["y", "e.weight_grad"]
    np.testing.assert_allclose(whole["e.weight_grad"], of_table + of_head.T, atol=1e-5)
    part = run(onnx_ops.gradient(language_model(), wrt="onnx::MatMul_9"), feeds)
    np.testing.assert_allclose(part["onnx::MatMul_9_grad"], of_head, atol=1e-5)


def test_a_copy_can_be_taken_apart_again():
    model = copies_apart(import_model(language_model()), ["e.weight", "onnx::MatMul_9"])
    built = graph.build(model.inputs, model.outputs)
    assert [node.op_type for node in built.graph.node] == ["Gather", "MatMul"]
    np.testing.assert_array_equal(stored(built)["onnx::MatMul_9"], TABLE.T)


def nearly(table):
    head = table.T.copy()
    head[1, -1] += 1e-3
    return head


@pytest.mark.parametrize(
    "model",
    [
        language_model(np.full((6, 4), 0.3, np.float32)),
        language_model(np.arange(24, dtype=np.float32).reshape(6, 4)),
        language_model(head=nearly(TABLE)),
        language_model(name="head.weight"),
    ],
    ids=["uniform", "counted", "different", "named"],
)
def test_equal_values_alone_tie_nothing(model):
    assert len(onnx_ops.parameters(model)) == 2


def test_what_graph_build_wrote_keeps_each_weight():
    x = graph.input("x", np.int64, ["N"])
    waves = np.sin(np.arange(6)[:, None] * [1, 0.5, 0.3, 0.1]).astype(np.float32)
    hidden = graph.weight("table", waves)[x] + graph.weight("grid", [0.5, 1.5, 0.5, 1.5])
    with warnings.catch_warnings(action="error"):
        found = onnx_ops.parameters(graph.build([x], {"y": hidden @ graph.weight("head", waves.T)}))
    assert set(found) == {"table", "grid", "head"}
