"""AdamW steps on a GPU, beside PyTorch on CUDA: `python -m benchmarks.gpu cuda webgpu`.

The models have random weights, so nothing is downloaded. Both sides get each batch from the host,
return the loss to it, and compute in float32.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn import functional as F

import onnx_ops
from benchmarks.models import noise, tokens, uneven
from tests.corpus import networks

LR, CHECKED_STEPS, TIMED_STEPS = 1e-4, 3, 10


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs)[0]


def bert(layers: int, width: int) -> torch.nn.Module:
    config = transformers.BertConfig(
        num_hidden_layers=layers, hidden_size=width, intermediate_size=4 * width, num_labels=10
    )
    return FirstOutput(transformers.BertForSequenceClassification(config))


def resnet50() -> torch.nn.Module:
    module = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=10))
    module(torch.from_numpy(noise(4, 3, 64, 64)))  # so that the statistics are not all alike
    return FirstOutput(module)


def ctc(logits: torch.Tensor, labels: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    frames = torch.full_like(lengths, len(logits))
    return F.ctc_loss(logits.log_softmax(2), labels, frames, lengths, reduction="none").mean()


@dataclass(frozen=True)
class Task:
    module: Callable[[], torch.nn.Module]
    inputs: dict[str, np.ndarray]
    goals: dict[str, np.ndarray]
    loss: onnx_ops.Loss
    torch_loss: Callable[..., torch.Tensor]


def classifying(module: Callable[[], torch.nn.Module], inputs: dict[str, np.ndarray]) -> Task:
    labels = np.arange(len(next(iter(inputs.values())))) % 10
    loss = onnx_ops.Loss("cross-entropy")
    return Task(module, inputs, {"labels": labels}, loss, F.cross_entropy)


def transcripts(batch: int, longest: int) -> dict[str, np.ndarray]:
    labels = np.random.default_rng(0).integers(1, 29, (batch, longest))
    return {"labels": labels, "label_lengths": uneven(batch, longest)}


TASKS = {
    "MiniLM 64x128": classifying(lambda: bert(6, 384), tokens(64, 128)),
    "BERT-base 32x128": classifying(lambda: bert(12, 768), tokens(32, 128)),
    "ResNet-50 32x224x224": classifying(resnet50, {"pixels": noise(32, 3, 224, 224)}),
    "Conformer with CTC 64x200": Task(
        networks.Conformer,
        {"features": noise(64, 200, 40), "lengths": np.full(64, 200)},
        transcripts(64, 30),
        onnx_ops.Loss("ctc", layout="batch-first"),
        lambda log_probs, *goals: ctc(log_probs.transpose(0, 1), *goals),
    ),
    "CRNN with CTC 64x32x100": Task(
        networks.CRNN,
        {"image": noise(64, 1, 32, 100)},
        transcripts(64, 8),
        onnx_ops.Loss("ctc", layout="time-first"),
        ctc,
    ),
}


def export(module: torch.nn.Module, task: Task, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.backends.mha.set_fastpath_enabled(False)
        torch.onnx.export(
            module,
            tuple(map(torch.from_numpy, task.inputs.values())),
            path,
            input_names=list(task.inputs),
            opset_version=18,
            do_constant_folding=False,  # or BatchNorm's weights would not train
            dynamo=False,
        )


def torch_step(module: torch.nn.Module, task: Task, device: str) -> Callable[[], float]:
    module.to(device)
    for layer in module.modules():  # cuDNN has no backward pass for them in evaluation mode
        layer.train(isinstance(layer, torch.nn.RNNBase))
    optimizer = torch.optim.AdamW(module.parameters(), LR, fused=True)

    def step() -> float:
        inputs, goals = (
            [torch.from_numpy(x).to(device) for x in arrays.values()]
            for arrays in (task.inputs, task.goals)
        )
        optimizer.zero_grad()
        loss = task.torch_loss(module(*inputs), *goals)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def our_step(path: Path, task: Task, provider: str, tf32: bool) -> Callable[[], float]:
    trainer = onnx_ops.Trainer(path, loss=task.loss, lr=LR, provider=provider, tf32=tf32)
    return lambda: trainer.step(task.inputs | task.goals)


def measure(step: Callable[[], float]) -> tuple[list[float], float]:
    """The first losses, and the median milliseconds of the steps after them."""
    losses, times = [step() for _ in range(CHECKED_STEPS)], []
    for _ in range(TIMED_STEPS):
        start = time.perf_counter()
        step()
        times.append(1000 * (time.perf_counter() - start))
    return losses, statistics.median(times)


def compare(name: str, providers: list[str], tf32: bool, path: Path) -> None:
    task = TASKS[name]
    torch.manual_seed(0)
    module = networks.with_random_norms(task.module()).eval()
    export(module, task, path)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    expected, theirs = measure(torch_step(module, task, device))
    print(f"{name}: PyTorch on {device} {theirs:.1f} ms", flush=True)
    for provider in providers:
        losses, ours = measure(our_step(path, task, provider, tf32))
        error = np.max(np.abs(np.divide(losses, expected) - 1))
        print(f"{name}: {provider} {ours:.1f} ms, losses within {error:.0e}", flush=True)
        if not error < 1e-2:
            raise SystemExit(f"The losses are {losses}, but PyTorch's are {expected}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("providers", nargs="+")
    parser.add_argument("--only", default="", help="a part of the names of the tasks to run")
    parser.add_argument("--tf32", action="store_true", help="allow it to both sides on CUDA")
    given = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = given.tf32
    with tempfile.TemporaryDirectory() as folder:
        for name in (name for name in TASKS if given.only.lower() in name.lower()):
            compare(name, given.providers, given.tf32, Path(folder, "model.onnx"))


if __name__ == "__main__":
    main()
