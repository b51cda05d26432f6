"""How time and memory grow with the job: `python -m benchmarks.scale build|ctc|large`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

import onnx_ops
from benchmarks.harness import ort_run
from benchmarks.operators import ctc_inputs
from benchmarks.run import in_new_processes
from onnx_ops import graph
from onnx_ops.graph import op
from onnx_ops.graph.writing.serialize import build_ir


def deep_network(layers: int, width: int):
    """Six nodes for each layer."""
    x = y = graph.input("x", np.float32, ["batch", "time", width])
    matrix = np.full((width, width), 1 / width, np.float32) + np.eye(width, dtype=np.float32)
    for layer in range(layers):
        shift, scale = (graph.weight(f"{name}{layer}", matrix[0]) for name in ("shift", "scale"))
        mixed = op.Tanh(y @ graph.weight(f"weight{layer}", matrix) + shift)
        y = op.LayerNormalization(y + op.Softmax(mixed), scale)
    return build_ir([x], {"y": y})


def build_times() -> None:
    for layers in (200, 2000):
        model = deep_network(layers, 8)
        start = time.perf_counter()
        onnx_ops.gradient(model)
        print(f"{len(model.graph):,} nodes: {time.perf_counter() - start:.1f} s")


def ctc_times() -> None:
    base = (200, 16, 100, 20)
    tenfold = [(*base[:axis], 10 * base[axis], *base[axis + 1 :]) for axis in range(3)]
    model = onnx_ops.export_op("warpctc", grad=True)
    for sizes in [base, *tenfold, (10_000, 1, 32, 1000)]:
        run = ort_run(model, {**ctc_inputs(*sizes), "loss_grad": np.ones((sizes[1], 1), "f")})
        print(f"{sizes}: {1000 * min(timeit.repeat(run, number=1, repeat=9)):.1f} ms")


def write_large_model(path: Path) -> None:
    onnx_ops.save(deep_network(40, 4096), path)


def large_model_memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "large.onnx"), Path(folder, "grad.onnx")
        # A child starts with its parent's peak, so this process must stay small.
        in_new_processes(write_large_model, (source,))
        command = [sys.executable, "-m", "onnx_ops", "grad", source, "-o", result]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        assert status == 0
        size = Path(f"{source}.data").stat().st_size
        print(f"{size / 2**20:,.0f} MB of weights: peak memory {usage.ru_maxrss / 2**10:,.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = {"build": build_times, "ctc": ctc_times, "large": large_model_memory}
    parser.add_argument("job", choices=jobs)
    jobs[parser.parse_args().job]()
