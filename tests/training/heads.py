"""Small models that end in an activation, and their loss by PyTorch in float64."""

import numpy as np
import pytest

import onnx_ops
from tests.training.models import noise, parse, run

torch = pytest.importorskip("torch")
F = torch.nn.functional

NUMBERS = {"zero": 0, "one": 1, "two": 2, "eps": 1e-7, "quarter": 0.25, "rest": 0.75}
STORED = {name: np.float32(value) for name, value in NUMBERS.items()} | {
    "i0": np.array([0]),
    "i1": np.array([1]),
    "i2": np.array([2]),
    "picks": np.array([2, 0]),
    "scales": np.float32([1, 1, 2]),
    "pads": np.array([0, 0, 1, 0, 0, 0]),
    "yes": np.array([True, False, True, True]),
}
SOFTMAX, LOG_SOFTMAX, SIGMOID = (
    "p = Softmax<axis=1>(x)",
    "p = LogSoftmax<axis=1>(x)",
    "p = Sigmoid(x)",
)
SPELLED = "m = ReduceMax(x, i1) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, i1) p = Div(e, s)"
WIDE = "t = ReduceMax<keepdims=0>(x) c = Greater(t, zero)"


def head(body, shape="N,3,4", **weights):
    used = {name: value for name, value in STORED.items() if name in body}
    return parse(f"g (float[{shape}] x) => (float[] y) {{ {body} }}", **used, **weights)


def branches(yes, no):
    return f"""{WIDE} y = If(c) <then_branch = a () => (float[] u) {{ {yes} }},
        else_branch = b () => (float[] v) {{ {no} }}>"""


def upsampled(p, mode):
    return F.interpolate(p, scale_factor=2, mode=mode)


# What follows an activation: its nodes, and the same of `p`, and of `q` for a second activation.
TAILS = {
    "mean": ("y = ReduceMean<keepdims=0>(p, i2)", lambda p, q: p.mean(2)),
    "pool": ("g = GlobalAveragePool(p) y = Flatten(g)", lambda p, q: p.mean(2)),
    "sum": ("r = ReduceSum(p, i2) y = Mul(quarter, r)", lambda p, q: p.mean(2, True)),
    "window": ("y = AveragePool<kernel_shape=[2]>(p)", lambda p, q: F.avg_pool1d(p, 2, 1)),
    "max": ("y = ReduceMax(p, i2)", lambda p, q: p.amax(2, True)),
    "Mean": ("y = Mean(p, q)", lambda p, q: (p + q) / 2),
    "halved": ("r = Add(p, q) y = Div(r, two)", lambda p, q: (p + q) / 2),
    "weighted": (
        "a = Mul(p, quarter) b = Mul(rest, q) y = Sum(a, b)",
        lambda p, q: p / 4 + 0.75 * q,
    ),
    "concat": ("y = Concat<axis=2>(p, q)", lambda p, q: torch.cat([p, q], 2)),
    "slice": ("y = Slice(p, i0, i2, i1)", lambda p, q: p[:, :2]),
    "gather": ("y = Gather<axis=2>(p, picks)", lambda p, q: p[:, :, [2, 0]]),
    "split": ("a, y = Split<axis=2, num_outputs=2>(p)", lambda p, q: p[:, :, 2:]),
    "nearest": ("y = Resize(p, , scales)", lambda p, q: upsampled(p, "nearest")),
    "linear": ('y = Resize<mode="linear">(p, , scales)', lambda p, q: upsampled(p, "linear")),
    "where": ("y = Where(yes, p, q)", lambda p, q: p.where(torch.tensor(STORED["yes"]), q)),
    "cast": ("a = Cast<to=11>(p) b = Dropout(a) y = Cast<to=1>(b)", lambda p, q: p),
    "if": (branches("u = Identity(q)", "v = Identity(p)"), lambda p, q: q),
}


def with_tail(activation, tail):
    second = activation.replace("p =", "q =").replace("(x)", "(n)")
    return head(f"{activation} n = Mul(x, rest) {second} {TAILS[tail][0]}")


def compare(model, loss, x, output, wrt=("x",), rtol=2e-4):
    """`output(x)` gives the probabilities, and a dict of the inner tensors among `wrt`."""
    tensors = {"x": torch.tensor(x).double().requires_grad_()}
    p = output(tensors["x"])
    p, inner = p if isinstance(p, tuple) else (p, {})
    tensors |= inner
    rng = np.random.default_rng(0)
    if getattr(loss, "name", loss) == "bce":
        feeds = {"targets": rng.choice(np.float32([0, 0.25, 1]), p.shape)}
        t = torch.tensor(feeds["targets"])
        expected = -(t * p.log() + (1 - t) * (-p).log1p()).mean()
    else:
        feeds = {"labels": rng.integers(0, p.shape[1], p[:, 0].shape)}
        expected = F.nll_loss(p.log(), torch.tensor(feeds["labels"]))
    found = run(onnx_ops.gradient(model, wrt=list(wrt), loss=loss), {"x": x, **feeds})
    np.testing.assert_allclose(found["loss"], expected.item(), rtol=1e-5)
    for name, g in zip(wrt, torch.autograd.grad(expected, [tensors[n] for n in wrt]), strict=True):
        np.testing.assert_allclose(found[f"{name}_grad"], g, rtol=rtol, atol=1e-6, err_msg=name)
    return found


def confident(spread):
    """Beyond 17, float32 has no `1 - p`. Each row's values are far apart, to settle every max."""
    order = np.random.default_rng(1).permutation(24).reshape(2, 3, 4)
    return np.float32((order / 23 * 2 - 1) * spread) + noise(0, 2, 3, 4) / 10
