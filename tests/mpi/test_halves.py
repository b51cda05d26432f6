"""What other engines build on: the two halves of a step, and exchanging weights."""

import runpy
import sys

import numpy as np
import onnx
import pytest

from onnx_ops import InputError, Optimizer, Trainer, gradient
from tests.mpi.cases import CASES, labelled, take_steps, trainer_for
from tests.mpi.launching import ROOT
from tests.mpi.on_ranks import ACCUMULATING, PLAIN
from tests.training.models import classes_batch, run, stored, two_layers


@pytest.mark.parametrize("name", [PLAIN, ACCUMULATING, "ctc", "lora", "function of two types"])
@pytest.mark.filterwarnings("ignore:.*too few frames")
def test_the_halves_make_a_step_bit_for_bit(name):
    whole, halved = trainer_for(name), trainer_for(name)
    for step in range(3):
        ((loss, *_),) = take_steps(whole, name, [step])
        gradients = halved.compute_gradients(CASES[name][1](step))
        assert (gradients.loss, gradients.terms, halved.batches) == (loss, whole.terms, step)
        halved.apply_gradients(gradients)
    np.testing.assert_equal(halved.weights(), whole.weights())
    for attribute in ("steps", "gradient_norm", "terms", "too_short"):
        assert getattr(halved, attribute) == getattr(whole, attribute)


def test_gradients_are_the_gradient_files_and_the_callers_own():
    trainer, batch = trainer_for(PLAIN), labelled(0)
    expected = run(gradient(two_layers(), loss="cross-entropy"), batch)
    gradients = trainer.compute_gradients(batch)
    trainer.apply_gradients(gradients)
    trainer.step(labelled(1))
    assert (list(gradients), gradients.count) == (list(trainer.weights()), 4)
    for name, found in gradients.items():
        np.testing.assert_allclose(found, expected[f"{name}_grad"], atol=1e-6)


def test_shards_weighed_by_their_counts_give_the_joined_step():
    joined, engine, batch = trainer_for(PLAIN), trainer_for(PLAIN), labelled(0)
    cuts = (slice(3), slice(3, None))
    parts = [engine.compute_gradients({k: x[cut] for k, x in batch.items()}) for cut in cuts]
    counts = [x.count for x in parts]
    engine.apply_gradients({k: np.average([x[k] for x in parts], 0, counts) for k in parts[0]})
    joined.step(batch)
    for name, expected in joined.weights().items():
        np.testing.assert_allclose(engine.weights()[name], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: list(x.values()), "a dict of arrays, not a list"),
        (lambda x: dict([*x.items()][1:]), "the gradient of 'body.weight' is missing"),
        (lambda x: x | {"head.biass": 0}, "Did you mean 'head.bias'"),
        (lambda x: x | {"head.bias": np.zeros(1)}, r"in the shape \[3\], not float64\[1\]"),
        (lambda x: x | {"head.bias": ["a", "b", "c"]}, "must hold numbers"),
    ],
)
def test_unfit_gradients_are_refused(change, message):
    trainer = trainer_for(PLAIN)
    with pytest.raises(InputError, match=message):
        trainer.apply_gradients(change(trainer.compute_gradients(labelled(0))))
    assert trainer.batches == 0


def test_a_gradient_past_float32_skips_the_update():
    trainer = trainer_for(PLAIN)
    before = trainer.weights()
    with pytest.warns(RuntimeWarning, match="not finite"):
        trainer.apply_gradients(before | {"head.bias": np.full(3, 1e300)})
    np.testing.assert_equal(trainer.weights(), before)


def test_federated_sites_learn_the_classes_that_each_lacks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(two_layers(), "model.onnx")
    data, held_out = classes_batch(0, 300), classes_batch(1, 300)
    for number, rows in enumerate([data["labels"] == 0, data["labels"] > 0]):
        np.savez(f"{number}.npz", **{name: x[rows] for name, x in data.items()})
    monkeypatch.setattr(sys, "argv", ["", "model.onnx", "tuned.onnx", "0.npz", "1.npz"])
    runpy.run_path(ROOT / "examples/federated.py")

    def accuracy(model):
        return (run(model, {"x": held_out["x"]})["y"].argmax(1) == held_out["labels"]).mean()

    # The larger site alone could reach two thirds.
    assert accuracy("model.onnx") < 0.5 < 0.8 < accuracy("tuned.onnx")
    pooled = Trainer(
        "model.onnx", loss="cross-entropy", optimizer=Optimizer("sgd", momentum=0), lr=0.1
    )
    for _ in range(50):
        pooled.step(data)
    start, federated = (stored(onnx.load(x))["head.weight"] for x in ("model.onnx", "tuned.onnx"))
    goal = pooled.weights()["head.weight"]
    assert np.linalg.norm(federated - goal) < np.linalg.norm(start - goal) / 4
