"""Export each network of graphs/: its forward pass, its gradient graph and its training step."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import onnx_ops
from export import folders
from graphs import classifier, recogniser, toy_data, translator
from onnx_ops import graph

NETWORKS = {
    "recogniser": (recogniser, toy_data.utterances),
    "translator": (translator, toy_data.reversals),
    "classifier": (classifier, toy_data.texts),
}


def write(folder: Path) -> Iterator[str]:
    for name, (network, draw_batch) in NETWORKS.items():
        model = network.model()
        files = {
            f"{name}.onnx": model,
            f"{name}_grad.onnx": onnx_ops.gradient(model, loss=network.LOSS),
            f"{name}_step.onnx": onnx_ops.train_step(model, loss=network.LOSS),
        }
        for file, content in files.items():
            onnx_ops.save(content, folder / file)
            yield file
        batch: dict[str, Any] = draw_batch(np.random.default_rng(0), 4)
        with graph.atomic_write(folder / f"{name}_batch.npz") as scratch:
            np.savez(scratch, **batch)
        yield scratch.name


if __name__ == "__main__":
    folders.run(write, __doc__)
