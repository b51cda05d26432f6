"""A function as the loss: in the Trainer, in files, on the command line, and when it is misused."""

import re

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import Loss, OnnxOpsError, Optimizer, Trainer, Transform, graph
from onnx_ops.graph import op
from tests.training.models import classes_batch, command, noise, parse, run, stored, two_layers


def regularised(model):
    penalty = graph.weight("strength", 0.5) ** 2 * (model["hidden"] ** 2).mean()
    return {"fit": Loss("cross-entropy")(model), "small": penalty}


def terms_in_numpy(w, batch):
    w = {"strength": 0.5} | {name: x.astype(np.float64) for name, x in w.items()}
    hidden = np.tanh(batch["x"] @ w["body.weight"] + w["body.bias"])
    y = hidden @ w["head.weight"] + w["head.bias"]
    fit = np.log(np.exp(y).sum(1)) - y[np.arange(len(y)), batch["labels"]]
    return {"fit": fit.mean(), "small": w["strength"] ** 2 * (hidden**2).mean()}


def without_values(model):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in model.graph.initializer:
        tensor.ClearField("raw_data")
    return model


def test_save_writes_the_original_file(tmp_path):
    model = two_layers()
    model.doc_string, model.graph.node[1].doc_string = "about it", "about a node"
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("hidden", 1, ["batch", 5]))
    trainer = Trainer(model, loss=regularised, threads=1)
    trainer.step(classes_batch(0))
    trainer.save(tmp_path / "tuned.onnx")
    saved = onnx.load(tmp_path / "tuned.onnx")
    assert without_values(saved) == without_values(model)
    for name, before in stored(model).items():
        assert not np.array_equal(stored(saved)[name], before)
        np.testing.assert_array_equal(stored(saved)[name], trainer.weights()[name])


def test_evaluate_reports_each_term_as_a_mean_over_samples():
    trainer, batch = Trainer(two_layers(), loss=regularised, threads=1), classes_batch(0)
    parts = [{name: x[part] for name, x in batch.items()} for part in (np.s_[:3], np.s_[3:])]
    terms = terms_in_numpy(stored(two_layers()), batch)
    assert trainer.evaluate(parts) == pytest.approx(terms | {"loss": sum(terms.values())}, rel=1e-5)


def test_a_weight_of_the_loss_is_checkpointed_and_trains_whatever_wrt_says(tmp_path):
    first, second = (Trainer(two_layers(), loss=regularised, wrt="head.*", threads=1) for _ in "ab")
    first.step(classes_batch(0))
    first.save_checkpoint(tmp_path / "checkpoint")
    second.load_checkpoint(tmp_path / "checkpoint")
    assert second.weights().keys() == {"head.weight", "head.bias", "strength"}
    assert second.weights()["strength"] == first.weights()["strength"] < 0.5


def test_a_gradient_file_reports_the_terms_and_validates():
    model, batch = onnx_ops.gradient(two_layers(), loss=regularised), classes_batch(0)
    results, weights = run(model, batch), stored(two_layers()) | {"strength": np.array(0.5)}
    for name, term in terms_in_numpy(weights, batch).items():
        assert results[f"loss/{name}"] == pytest.approx(term, rel=1e-5)
    for name, w in weights.items():
        nudge = 1e-5 * noise(1, *w.shape).astype(np.float64) if w.shape else 1e-5
        up, down = (terms_in_numpy(weights | {name: w + d}, batch) for d in (nudge, -nudge))
        change = (sum(up.values()) - sum(down.values())) / 2
        assert (results[f"{name}_grad"] * nudge).sum() == pytest.approx(change, rel=1e-3)
    report = onnx_ops.validate(model)
    assert report.ok, report
    assert any(check.name == "gradients" and check.status == "passed" for check in report.checks)


def test_a_step_file_reports_the_terms():
    batch = classes_batch(0)
    results = run(onnx_ops.train_step(two_layers(), loss=regularised), batch)
    for name, term in terms_in_numpy(stored(two_layers()), batch).items():
        assert results[f"loss/{name}"] == pytest.approx(term, rel=1e-5)


def test_two_built_in_losses_share_their_labels():
    def loss(model):
        other = model(x=-model["x"])
        return {"plain": Loss("cross-entropy")(model), "negated": Loss("cross-entropy")(other)}

    trainer, batch = Trainer(two_layers(), loss=loss, threads=1), classes_batch(0)
    trainer.step(batch)
    for name, x in {"plain": batch["x"], "negated": -batch["x"]}.items():
        expected = terms_in_numpy(stored(two_layers()), batch | {"x": x})["fit"]
        assert trainer.terms[name] == pytest.approx(expected, rel=1e-5)


def test_a_second_run_reads_the_weights_as_they_train_and_may_be_the_only_one():
    def loss(model):
        other = model(x=graph.input("other", np.float32, ["batch", 4]))
        return Loss("cross-entropy")(other) + (other["head.bias"] ** 2).sum()

    trainer, batch = Trainer(two_layers(), loss=loss, lr=0.1, threads=1), classes_batch(0)
    for _ in range(3):
        weights = trainer.weights()
        expected = terms_in_numpy(weights, batch)["fit"] + (weights["head.bias"] ** 2).sum()
        found = trainer.step({"other": batch["x"], "labels": batch["labels"]})
        assert found == pytest.approx(expected, rel=1e-5)


def test_a_small_weight_of_a_constant_node_is_not_folded_into_the_loss():
    model = parse("""g (float[batch, 2] x) => (float[batch, 2] y) {
        weight = Constant<value = float[2] {1, 2}>()  y = Mul(x, weight) }""")

    def loss(model):
        return model["y"].sum() + (model["weight"] * model["weight"] * 3).sum()

    optimizer = Optimizer("sgd", momentum=0)
    trainer = Trainer(model, loss=loss, optimizer=optimizer, lr=0.1, wrt="weight", threads=1)
    w = np.array([1.0, 2.0])
    for _ in range(2):
        assert trainer.step({"x": np.ones((1, 2), "f")}) == pytest.approx((w + 3 * w * w).sum())
        w -= 0.1 * (1 + 6 * w)


def test_a_loss_may_hold_a_gradient():
    """The input's gradient of `x @ w` is `w`, so this penalty is the sum of its squares."""

    def loss(model):
        (slope,) = onnx_ops.autodiff.gradients(model["y"], [model["x"]])
        return (slope * slope).sum()

    w = noise(0, 4, 1)
    model = parse("g (float[batch, 4] x) => (float[batch, 1] y) { y = MatMul(x, w) }", w=w)
    trainer = Trainer(model, loss=loss, optimizer="sgd", lr=0.1, threads=1)
    assert trainer.step({"x": noise(1, 1, 4)}) == pytest.approx((w * w).sum())
    np.testing.assert_allclose(trainer.weights()["w"], 0.8 * w, rtol=1e-6)


PLUGIN = """
from tests.training.test_loss_functions import regularised as my_loss
"""


def test_all_three_commands_take_a_plugins_loss_and_groups(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_losses.py").write_text(PLUGIN)
    onnx.save(two_layers(), "model.onnx")
    np.savez("data.npz", **(batch := classes_batch(0)))
    loss = "model.onnx --plugin my_losses.py --loss my_loss".split()
    update = "--lr 0.1 --group *.bias:weight_decay=0 --group head*:lr_factor=3".split()
    groups = {"*.bias": {"weight_decay": 0}, "head*": {"lr_factor": 3}}
    optimizer = Optimizer(groups=groups)
    trainer = Trainer("model.onnx", loss=regularised, optimizer=optimizer, lr=0.1, threads=1)
    first_loss = trainer.step(batch)

    assert command("grad", *loss, "-o", "grad.onnx") == 0
    assert run("grad.onnx", batch)["loss"] == pytest.approx(first_loss)
    assert command("train-step", *loss, *update, "-o", "step.onnx") == 0
    data = "--data data.npz --eval-data data.npz --batch-size 16 --steps 1 --threads 1".split()
    assert command("train", *loss, *update, *data, "-o", "tuned.onnx") == 0
    assert "small" in capsys.readouterr().out
    results = run("step.onnx", batch)
    for name, array in stored(onnx.load("tuned.onnx")).items():
        np.testing.assert_allclose(array, trainer.weights()[name], atol=1e-5)
        np.testing.assert_allclose(array, results[f"next/weight/{name}"], atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--group head", "--group"),
        ("--group head*:lr_factor=fast", "fast"),
        ("--group head*:speed=1", "no option `speed`"),
        ("--group tail*:lr_factor=2", "matches no weight"),
    ],
)
def test_a_bad_group_on_the_command_line(flags, message, tmp_path, capsys):
    onnx.save(two_layers(), path := tmp_path / "model.onnx")
    assert command("train-step", path, "--loss", "mse", *flags.split(), "-o", tmp_path / "s") != 0
    assert message in capsys.readouterr().err


def total(model):
    return model["y"].sum()


def given(name, *shape):
    return graph.input(name, np.float32, shape).sum()


BAD_LOSSES = {
    "None": lambda m: None,
    "0.5": lambda m: 0.5,
    "scalar": lambda m: m["y"],
    "int64": lambda m: op.ArgMax(m["y"]).sum(),
    "no terms": lambda m: {},
    "the term 'b'": lambda m: {"a": total(m), "b": 1.0},
    "cannot be named 'a/b'": lambda m: {"a/b": total(m)},
    "cannot be named 'loss'": lambda m: {"loss": total(m), "other": total(m)},
    "Did you mean 'hidden'": lambda m: m["hiden"].sum(),
    "has no input 'z'": lambda m: total(m(z=m["x"])),
    "must be a tensor": lambda m: total(m(x=noise(0, 2, 4))),
    "the model takes": lambda m: total(m(x=m["y"])),
    "by keyword": lambda m: total(m(m["x"])),
    "does not depend on any": lambda m: m["x"].sum(),
    "that name is taken": lambda m: total(m) * graph.weight("hidden", 1.0),
    "adds a weight 'a'": lambda m: total(m) * graph.weight("a", 1.0) * graph.weight("a", 2.0),
    "two inputs of one name": lambda m: total(m) * given("a", 2) * given("a", 3),
    "'x'": lambda m: total(m) * given("x", "batch", 4),
    "a prefix": lambda m: total(m) * total(graph.include(two_layers(), {"x": m["x"]})),
    "called on one model": lambda m: Loss("mse")(m["y"]),
    "takes one argument": lambda y, labels: y.sum(),
}


@pytest.mark.parametrize("make", [Trainer, onnx_ops.train_step])
@pytest.mark.parametrize("message", BAD_LOSSES)
def test_a_bad_loss_function(message, make):
    with pytest.raises(OnnxOpsError, match=re.escape(message)):
        make(two_layers(), loss=BAD_LOSSES[message])


def chain(update, slots=()):
    return {"optimizer": [Transform("mine", update, slots)]}


PAIR = {"a": two_layers(), "b": two_layers()}
BAD_SETTINGS = {
    "`of` has no use": lambda: {"of": "y"},
    "a loss is a name": lambda: {"loss": 3},
    "must be a function": lambda: {"model": PAIR, "loss": "mse"},
    "is empty": lambda: {"model": {}},
    "cannot be the key": lambda: {"model": {"../a": two_layers()}},
    "only in case": lambda: {"model": {"a": two_layers(), "A": two_layers()}},
    "no model 'y'": lambda: {"model": PAIR},
    "matches no weight": lambda: {"optimizer": Optimizer(groups={"tail*": {"lr_factor": 2}})},
    "no option `lr`": lambda: {"optimizer": Optimizer(groups={"*": {"lr": 2}})},
    "no option `momentum`": lambda: {"optimizer": Optimizer(groups={"*": {"momentum": 0.5}})},
    "`lr_factor` must be": lambda: {"optimizer": Optimizer(groups={"*": {"lr_factor": -1}})},
    "maps patterns": lambda: {"optimizer": Optimizer(groups=[{"lr_factor": 2}])},
    "holds `Transform`s": lambda: {"optimizer": [abs]},
    "have a slot 'm'": lambda: {"optimizer": [Transform.momentum(), Transform.adam()]},
    "cannot be named 'weight'": lambda: chain(lambda g, *_: g, ["weight"]),
    "'mine' made None": lambda: chain(lambda *_: None),
    "'mine' made tensor float32[]": lambda: chain(lambda g, *_: g.sum()),
    "'mine' set the slot 'v'": lambda: chain(lambda g, w, slots, _: slots.setdefault("v", g)),
    "takes (direction, weight, slots, step)": lambda: chain(lambda g: g),
}


@pytest.mark.parametrize("make", [Trainer, onnx_ops.train_step])
@pytest.mark.parametrize("message", BAD_SETTINGS)
def test_bad_settings(message, make):
    with pytest.raises(OnnxOpsError, match=re.escape(message)):
        make(**{"model": two_layers(), "loss": total} | BAD_SETTINGS[message]())


def test_a_term_may_have_the_name_of_an_input():
    x = graph.input("x", np.float32, ["batch", 2])
    model = graph.build([x], {"y": x @ graph.weight("w", np.eye(2, dtype=np.float32))})
    trainer = onnx_ops.Trainer(model, loss=lambda model: {"x": model["y"].mean()})
    assert trainer.evaluate({"x": np.ones((3, 2), np.float32)}) == {"loss": 1, "x": 1}
