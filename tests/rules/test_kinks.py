"""Ties, kinks and poles: the conventions in docs/differentiable-operators.md."""

import numpy as np
import pytest

from onnx_ops.graph import op
from tests.rules.checks import gradients_of
from tests.rules.rows import built

INF = np.inf


def slope(function, *points, opset=18):
    entry = built("kink", function, np.array(points, np.float32), opset=opset)
    return gradients_of(entry, dynamic=True)["x0"]


# Ours, PyTorch's, the points, and the slopes there.
SHARED_WITH_PYTORCH = {
    "Relu": (op.Relu, lambda x: x.relu(), [0, 1e-30], [0, 1]),
    "Abs": (op.Abs, abs, [0], [0]),
    "LeakyRelu": (
        lambda x: op.LeakyRelu(x, alpha=0.25),
        lambda x: x.prelu(x.new([0.25])),
        [0],
        [0.25],
    ),
    "PRelu": (lambda x: op.PRelu(x, [0.25]), lambda x: x.prelu(x.new([0.25])), [0], [0.25]),
    "Clip": (lambda x: op.Clip(x, 0, 6), lambda x: x.clamp(0, 6), [-1, 0, 6, 7], [0, 1, 1, 0]),
    "Max": (lambda x: op.Max(x, 1), lambda x: x.maximum(x.new([1])), [0, 1, 2], [0, 0.5, 1]),
    "ReduceMax": (op.ReduceMax, lambda x: x.amax(), [3, 1, 3, 3], [1 / 3, 0, 1 / 3, 1 / 3]),
    "ReduceMin": (op.ReduceMin, lambda x: x.amin(), [1, 1, 3], [0.5, 0.5, 0]),
    "ReduceL2": (op.ReduceL2, lambda x: x.norm(), [0, 0], [0, 0]),
    "ReduceProd": (op.ReduceProd, lambda x: x.prod(), [2, 0, 3], [0, 6, 0]),
    "Pow": (lambda x: x**0, lambda x: x**0, [0], [0]),
    "exponent": (lambda x: 0**x, lambda x: 0**x, [2], [0]),
}


@pytest.mark.parametrize("name", SHARED_WITH_PYTORCH)
def test_convention(name):
    ours, _, points, expected = SHARED_WITH_PYTORCH[name]
    np.testing.assert_allclose(slope(ours, *points), expected, rtol=1e-6)


def test_the_conventions_are_pytorchs():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    cases = {name: case[1:] for name, case in SHARED_WITH_PYTORCH.items()}
    for name, points in {"HardSigmoid": [-3, 3], "HardSwish": [-3, 3], "Elu": [0]}.items():
        ours = getattr(op, name)
        attrs = {"HardSigmoid": {"alpha": 1 / 6}, "Elu": {"alpha": 1.0}}.get(name, {})
        expected = slope(lambda x, ours=ours, attrs=attrs: ours(x, **attrs), *points)
        cases[name] = getattr(functional, name.lower()), points, expected
    for name, (theirs, points, expected) in cases.items():
        x = torch.tensor(points, dtype=torch.float32, requires_grad=True)
        theirs(x).sum().backward()
        np.testing.assert_allclose(x.grad, expected, rtol=1e-6, err_msg=name)


FINITE = {
    "root of a rectifier": (lambda x: op.Sqrt(op.Relu(x)), [-1, 4], [0, 0.25]),
    "power of a rectifier": (lambda x: op.Relu(x) ** 0.5, [-1, 4], [0, 0.25]),
    "length of nothing": (lambda x: op.Sqrt((x * x).sum()), [0, 0], [0, 0]),
    "angle of a clipped cosine": (lambda x: op.Acos(op.Clip(x, -1, 1)), [1.5, 0], [0, -1]),
    "unused root": (lambda x: op.Where(x > 0, op.Sqrt(x), x), [-4, 0, 4], [1, 1, 0.25]),
    "unused power": (lambda x: op.Where(x > 0, x**1.5, x), [-4, 4], [1, 3]),
    "unused logarithm": (lambda x: op.Where(x > 0, op.Log(x), x), [-1, 0, 2], [1, 1, 0.5]),
    "unused reciprocal": (lambda x: op.Where(x > 0, op.Reciprocal(x), x), [0, 2], [1, -0.25]),
    "unused overflow": (lambda x: op.Where(x > 20, x, op.Exp(x)), [200, 0], [1, 1]),
    "logistic by hand": (lambda x: 1 / (1 + op.Exp(-x)), [-200, 0], [0, 0.25]),
    "masked log-sum-exp": (op.ReduceLogSumExp, [-INF, 1e4, 1e4], [0, 0.5, 0.5]),
    "all masked": (op.ReduceLogSumExp, [-INF, -INF], [0, 0]),
    "Elu": (op.Elu, [-1e30, 1e30], [0, 1]),
    "Softplus": (op.Softplus, [-30, 1e30], [np.exp(-30), 1]),
    "Mish": (op.Mish, [-1e30, 1e30], [0, 1]),
    "Erf": (op.Erf, [-1e30, 1e30], [0, 0]),
    "Gelu": (op.Gelu, [-1e30, 1e30], [0, 1]),
    "tanh Gelu": (lambda x: op.Gelu(x, approximate="tanh"), [-1e30, -30, 30, 1e30], [0, 0, 1, 1]),
    "zero vector": (op.LpNormalization, [0, 0], [0, 0]),
}


@pytest.mark.parametrize("name", FINITE)
def test_no_nan_where_the_gradient_is_finite(name):
    function, points, expected = FINITE[name]
    np.testing.assert_allclose(slope(function, *points), expected, rtol=1e-5, atol=1e-20)


def test_a_pole_that_is_used_stays_infinite():
    assert slope(op.Log, 0) == INF
    assert slope(lambda x: x**-1.0, 0) == -INF
