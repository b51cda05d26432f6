"""Seeded random graphs with mixed broadcasting, where a dynamic axis is sometimes 1."""

import numpy as np
import pytest

import onnx_ops
from onnx_ops import graph
from onnx_ops.graph import op
from tests.rules.checks import assert_right
from tests.rules.differences import cotangent_for, runner

RANK, GRAPHS, RUNS = 3, 30, 4

# All are smooth, and keep values near 1, so that finite differences stay sharp.
UNARY = [
    op.Tanh,
    op.Sin,
    op.Erf,
    lambda x: op.Sqrt(x * x + 1),
    lambda x: x.sum(-1, keepdims=True) / 2,
    lambda x: x.mean(0) if x.rank > 1 else x,
    lambda x: op.Softmax(x, axis=0),
    lambda x: op.CumSum(x, -1) / 2,
    lambda x: x[..., ::-1],
    lambda x: x[:1],
    lambda x: graph.reshape_like(op.Flatten(x, axis=0), x),
]
BINARY = [
    op.Add,
    op.Sub,
    op.Mul,
    op.Mean,
    lambda a, b: a / (b * b + 1),
    lambda a, b: op.Sigmoid(a) ** op.Sigmoid(b),
    lambda a, b: op.Expand(a, op.Shape(b)),
    lambda a, b: op.Where(op.Equal(graph.arange(a.size(-1)) % 2, 0), a, b),
    lambda a, b: op.Sum(a, b, a) / 2,
]


def random_graph(rng):
    """The model, and each input's axes: a static size, or a label that several inputs may share."""
    full = rng.integers(2, 4, RANK).tolist()
    shapes = {}
    for name in "abcd":
        axes = [
            [1, size, f"shared{axis}", f"{name}{axis}", None][rng.integers(5)]
            for axis, size in enumerate(full)
        ]
        shapes[name] = axes[rng.integers(RANK) :]
    inputs = [graph.input(name, np.float32, shape) for name, shape in shapes.items()]
    pool = list(inputs)
    for _ in range(10):
        a, b = (pool[index] for index in rng.integers(len(pool), size=2))
        unary = rng.random() < 0.35
        choices = UNARY if unary else BINARY
        pool.append(choices[rng.integers(len(choices))](*([a] if unary else [a, b])))
    y = op.Sum(*pool[-3:], *(op.Sin(x) for x in inputs))
    return graph.build(inputs, {"y": y}), shapes, full


def random_feeds(rng, shapes, full):
    labelled = {}

    def size(declared, whole):
        if isinstance(declared, int):
            return declared
        drawn = [1, whole][rng.integers(2)]
        return drawn if declared is None else labelled.setdefault(declared, drawn)

    return {
        name: rng.uniform(-1, 1, list(map(size, shape, full[-len(shape) :]))).astype(np.float32)
        for name, shape in shapes.items()
    }


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_random_graph(seed):
    rng = np.random.default_rng(seed)
    model, shapes, full = random_graph(rng)
    forward, backward = runner(model), runner(onnx_ops.gradient(model, "y", list(shapes)))
    for _ in range(RUNS):
        feeds = random_feeds(rng, shapes, full)
        cotangent = cotangent_for(forward(feeds)["y"])
        results = backward(feeds | {"y_grad": cotangent})
        claims = {name: results[f"{name}_grad"] for name in shapes}
        assert_right(forward, feeds, "y", cotangent, claims)
