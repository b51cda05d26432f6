"""Small models from the builder, for the tests that need no PyTorch."""

import numpy as np
import onnx

from onnx_ops import graph
from onnx_ops.autodiff.transforms.record import DerivativeRecord
from onnx_ops.graph import op
from tests.rules.differences import runner


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def mlp(batch="batch", dtype=np.float32, between=lambda hidden: hidden, outputs=2):
    """`y = between(tanh(x @ w1 + b1)) @ w2`, with the inner value `hidden`."""
    x = graph.input("x", dtype, [batch, 3])
    shapes = {"w1": (3, 4), "b1": (4,), "w2": (4, outputs)}
    w1, b1, w2 = (graph.weight(name, normal(*shape, dtype=dtype)) for name, shape in shapes.items())
    return graph.build([x], {"y": between(op.Tanh(x @ w1 + b1).named("hidden")) @ w2})


def centred(hidden):
    """It mixes the samples, as BatchNorm does in training."""
    return op.Sin(hidden - hidden.mean(0, keepdims=True))


def run(model, **feeds):
    """On a plain session. The file must be valid, and of standard operators alone."""
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} <= {"", "onnx_ops"}
    return runner(model)(feeds)


def record_of(model):
    return DerivativeRecord.read({entry.key: entry.value for entry in model.metadata_props})
