"""A rewritten group has the gradient of its own nodes, also at corners and at extreme values."""

import math

import numpy as np
import pytest

import onnx_ops
from onnx_ops import graph
from onnx_ops.graph import op
from tests.rules.differences import cotangent_for, runner
from tests.rules.rows import values

EDGES = np.float32([-1e30, -90, -3.000001, -3, -2.999999, 0, 0, 2.999999, 3, 3.000001, 90, 1e30])
AFFINE = values(12), values(12, seed=1)


def layer_norm(x, inner):
    x = op.Sin(x) * 1e-20  # a variance that underflows
    centred = x - x.mean([2], keepdims=True)
    deviation = op.Sqrt(inner((centred * centred).mean([2], keepdims=True)) + 1e-5)
    return centred / deviation * AFFINE[0] + AFFINE[1]


def masked_attention(x, inner):
    scores = op.Tanh(x).reshape(1, 3, 4) + np.float32([[0], [-np.inf], [-3e38]])
    y = inner(op.Softmax(scores)) @ values(1, 4, 2)
    return op.Where(op.IsNaN(y), 0, y)


GROUPS = {
    "hard swish": lambda x, inner: x * inner(op.Clip(x + 3, 0, 6)) / 6,
    "gelu": lambda x, inner: x * (inner(op.Erf(x / math.sqrt(2))) + 1) * 0.5,
    "swish": lambda x, inner: x * inner(op.Sigmoid(x)),
    "pool": lambda x, inner: op.MaxPool(inner(op.Relu(x)), kernel_shape=[2], pads=[1, 1]),
    "zero gain": lambda x, inner: inner(op.Conv(x, values(2, 1, 2))) * np.float32([[0], [2]]),
    "scaled product": lambda x, inner: inner(x @ values(12, 2)) / 1e-3,
    "layer norm": layer_norm,
    "attention": masked_attention,
}


@pytest.mark.parametrize("name", GROUPS)
def test_a_rewrite_changes_no_gradient(name):
    """A group stays as it is if one of its inner values is an output."""
    x, inner = graph.input("x", np.float32, [1, 1, EDGES.size]), []
    y = GROUPS[name](x, lambda value: inner.append(value) or value)
    found = []
    for outputs in ({"y": y}, {"y": y, "inner": inner[0]}):
        model, feeds = graph.build([x], outputs), {"x": EDGES.reshape(x.shape)}
        feeds["y_grad"] = cotangent_for(runner(model)(feeds)["y"])
        found.append(runner(onnx_ops.gradient(model, "y", ["x"]))(feeds)["x_grad"])
    assert np.isfinite(found[1]).all()
    np.testing.assert_allclose(*found, rtol=1e-4, atol=1e-5)
