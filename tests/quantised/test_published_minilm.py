"""The int8 MiniLM that is published for transformers.js."""

import numpy as np
import pytest

import onnx_ops
from tests.training.models import noise, run

hub = pytest.importorskip("huggingface_hub")
pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(1000, 20000, (4, 12))
FEEDS = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "token_type_ids": IDS * 0}


@pytest.fixture(scope="module")
def path():
    return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


def test_its_gradient_is_near_that_of_the_dequantised_model(path):
    feeds, name = (
        FEEDS | {"last_hidden_state_grad": noise(0, 4, 12, 384)},
        "embeddings.LayerNorm.bias",
    )
    found, expected = (
        run(onnx_ops.gradient(model, wrt=name), feeds)[f"{name}_grad"]
        for model in (path, onnx_ops.dequantize(path))
    )
    assert found @ expected > 0.97 * np.linalg.norm(found) * np.linalg.norm(expected)


def test_lora_learns_and_the_saved_file_keeps_the_loss(path, tmp_path):
    targets = np.roll(run(path, FEEDS)["last_hidden_state"], 1, axis=0)
    trainer = onnx_ops.Trainer(path, loss="mse", lora=onnx_ops.LoRA(), lr=2e-3, threads=1)
    assert len(trainer.weights()) == 2 * 6 * 6
    losses = [trainer.step(FEEDS | {"targets": targets}) for _ in range(25)]
    trainer.save(tuned := tmp_path / "tuned.onnx")
    kept = np.mean((run(tuned, FEEDS)["last_hidden_state"] - targets) ** 2)
    assert kept < losses[0] / 2
    assert kept == pytest.approx(trainer.evaluate(FEEDS | {"targets": targets})["loss"], rel=0.01)
    assert tuned.stat().st_size < 25 * 2**20
