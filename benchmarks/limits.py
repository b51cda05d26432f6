"""The least time that a job can take: that of its matrix products, or of its memory traffic."""

import json
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime as ort

from benchmarks.harness import Limit, ort_run
from onnx_ops import graph

# onnxruntime reaches its full rate on square matrices of this size.
SIDE = 1024


def products(operations: float) -> Limit:
    """So many multiplications and additions, at the rate of one large product with a constant."""
    matrix = np.ones((SIDE, SIDE), np.float32)
    x = graph.input("x", np.float32, matrix.shape)
    run = ort_run(graph.build([x], {"y": x @ graph.weight("w", matrix)}), {"x": matrix})
    return Limit("products", run, operations / (2 * SIDE**3))


def memory(size: float) -> Limit:
    """Negating a vector, which reads and writes `size` bytes in all."""
    vector = np.ones(int(size) // 8, np.float32)
    x = graph.input("x", np.float32, vector.shape)
    return Limit("memory", ort_run(graph.build([x], {"y": -x}), {"x": vector}), 1)


def gradient_operations(path: Path, feeds: Mapping[str, np.ndarray]) -> int:
    """Each product of a model, and two more for its gradients. The first layer needs only one."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")  # it hides weights' shapes
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = ort.InferenceSession(path, options)
        session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    nodes = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
    counts = list(filter(None, map(_operations, nodes)))
    return 3 * sum(counts) - counts[0]


def _operations(node: dict) -> int:
    if node["op_name"] not in ("Conv", "Gemm", "MatMul", "GRU", "LSTM"):
        return 0
    (x, weight, *others), (y, *_) = (
        [shape for typed in node[f"{side}_type_shape"] for shape in typed.values()]
        for side in ("input", "output")
    )
    if node["op_name"] in ("GRU", "LSTM"):
        return 2 * math.prod(x[:2]) * (math.prod(weight) + math.prod(others[0]))
    return 2 * math.prod(y) * (math.prod(weight[1:]) if node["op_name"] == "Conv" else x[-1])
