"""How building a gradient graph grows: `python -m benchmarks.scale [--large]`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import onnx_ops
from onnx_ops import graph
from onnx_ops.graph import op
from onnx_ops.graph.serialize import build_ir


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


def large_model_memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "large.onnx"), Path(folder, "grad.onnx")
        onnx_ops.save(deep_network(40, 4096), source)
        command = [sys.executable, "-m", "onnx_ops", "grad", source, "-o", result]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        assert status == 0
        size = Path(f"{source}.data").stat().st_size
        print(f"{size / 2**20:,.0f} MB of weights: peak memory {usage.ru_maxrss / 2**10:,.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="measure a 2.7 GB model's memory")
    large_model_memory() if parser.parse_args().large else build_times()
