"""`onnx-ops apply-state` makes of a step file's state the model that the Trainer saves."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import onnx_ops
from onnx_ops import LoRA
from tests.training.models import classes_batch, command, plain_session, run, two_layers

BATCHES = [classes_batch(seed) for seed in range(3)]
WEIGHT = "state/weight/head.bias"


@pytest.fixture(autouse=True)
def _beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx_ops.save(two_layers(), "model.onnx")


def state_after_steps(*flags):
    files = ["-o", "step.onnx", "--initial-state", "initial"]
    flags = ["--loss", "cross-entropy", "--lr", 0.05, *flags]
    assert command("train-step", "model.onnx", *flags, *files) == 0
    state, session = load_file("initial"), plain_session("step.onnx")
    for batch in BATCHES:
        results = run(session, state | batch)
        state |= {k.replace("next/", "state/"): x for k, x in results.items() if "next/" in k}
    return state


def assert_is_the_trainers(path, **settings):
    trainer = onnx_ops.Trainer("model.onnx", loss="cross-entropy", lr=0.05, threads=1, **settings)
    for batch in BATCHES:
        trainer.step(batch)
    feeds = {"x": BATCHES[0]["x"]}
    np.testing.assert_allclose(run(path, feeds)["y"], trainer.predict(feeds)["y"], atol=1e-5)
    assert onnx.load(path).metadata_props == two_layers().metadata_props


@pytest.mark.parametrize("name", ["state.safetensors", "state.npz"])
def test_the_model_gets_the_states_weights(name):
    state = state_after_steps()
    np.savez(name, **state) if name.endswith(".npz") else save_file(state, name)
    assert command("apply-state", "model.onnx", name, "-o", "tuned.onnx") == 0
    assert_is_the_trainers("tuned.onnx")


def test_adapters_are_merged_once_their_alpha_is_given(capfd):
    save_file(state_after_steps("--lora", 2), "state")
    arguments = ["apply-state", "model.onnx", "state", "-o", "tuned.onnx"]
    assert command(*arguments) == 2
    assert "--lora-alpha, which for this rank was 4" in " ".join(capfd.readouterr().err.split())
    assert command(*arguments, "--lora-alpha", 4) == 0
    assert_is_the_trainers("tuned.onnx", lora=LoRA(2, 4))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({WEIGHT: np.zeros(4, np.float32)}, "must have the shape [3]"),
        ({WEIGHT: np.full(3, np.nan, np.float32)}, "no NaN"),
        ({f"{WEIGHT}s": np.zeros(3, np.float32)}, "no weight 'head.biass'"),
        ({"head.bias": np.zeros(3, np.float32)}, "no tensor named state/weight/"),
        (b"\x10\0\0", "cut off"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(state, message, capfd):
    Path("state").write_bytes(state) if isinstance(state, bytes) else save_file(state, "state")
    assert command("apply-state", "model.onnx", "state", "-o", "tuned.onnx") == 2
    assert message in " ".join(capfd.readouterr().err.split())
    assert not Path("tuned.onnx").exists()
