"""Whisper-tiny's encoder and decoder train together as in PyTorch, and are saved as two files."""

import numpy as np
import onnx
import pytest

import onnx_ops
from tests.training.models import noise, run

STEPS, LR = 3, 1e-5


def export(whisper, folder, batch):
    import torch

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = whisper.model.encoder

        def forward(self, input_features):
            return self.encoder(input_features).last_hidden_state

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder, self.head = whisper.model.decoder, whisper.proj_out

        def forward(self, input_ids, encoder_hidden_states):
            given = {"encoder_hidden_states": encoder_hidden_states, "use_cache": False}
            return self.head(self.decoder(input_ids, **given).last_hidden_state)

    examples = {
        "encoder": (Encoder(), (batch["input_features"],), "last_hidden_state"),
        "decoder": (Decoder(), (batch["input_ids"], torch.zeros(1, 1500, 384)), "logits"),
    }
    for key, (module, inputs, output) in examples.items():
        path = folder / f"{key}.onnx"
        torch.onnx.export(module.eval(), inputs, path, output_names=[output], verbose=False)
    return {key: folder / f"{key}.onnx" for key in examples}


def transcription_loss(models):
    heard = models["encoder"]["last_hidden_state"]
    return onnx_ops.Loss("cross-entropy")(models["decoder"](encoder_hidden_states=heard))


@pytest.mark.large
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_losses_are_pytorchs(tmp_path, provider):
    import torch
    from transformers import WhisperForConditionalGeneration

    whisper = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
    whisper.model.encoder.embed_positions.requires_grad_(True)  # the file cannot say otherwise
    tokens = np.array([[50258, 50259, 50359, 50363, 440, 32967, 5510, 412, 3407, 13, 50257]])
    features = noise(0, 1, 80, 3000) / 2
    batch = {"input_features": features, "input_ids": tokens[:, :-1], "labels": tokens[:, 1:]}
    tensors = {name: torch.tensor(x) for name, x in batch.items()}
    paths = export(whisper, tmp_path, tensors)

    def their_loss():
        given = {"decoder_input_ids": tensors["input_ids"], "labels": tensors["labels"]}
        return whisper(tensors["input_features"], **given).loss

    trainer = onnx_ops.Trainer(paths, loss=transcription_loss, lr=LR, provider=provider, threads=1)
    optimizer, losses = torch.optim.AdamW(whisper.parameters(), LR), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := their_loss()).backward()
        optimizer.step()
        losses.append((trainer.step(batch), loss.item()))

    trainer.save(folder := tmp_path / "tuned")
    heard = run(folder / "encoder.onnx", {"input_features": features})["last_hidden_state"]
    assert not np.allclose(
        heard, run(paths["encoder"], {"input_features": features})["last_hidden_state"], atol=1e-3
    )
    feeds = {"input_ids": batch["input_ids"], "encoder_hidden_states": heard}
    logits = torch.tensor(run(folder / "decoder.onnx", feeds)["logits"][0])
    saved = torch.nn.functional.cross_entropy(logits, tensors["labels"][0])
    losses.append((saved.item(), their_loss().item()))
    print("ours and PyTorch's:", losses)
    np.testing.assert_allclose(*zip(*losses, strict=True), rtol=1e-3)
    assert losses[-1][0] < 0.9 * losses[0][0]
    for key, path in paths.items():
        before, after = (
            onnx.load(x, load_external_data=False) for x in (path, folder / f"{key}.onnx")
        )
        for part in ("node", "input", "output"):
            assert getattr(after.graph, part) == getattr(before.graph, part)
