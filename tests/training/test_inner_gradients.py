"""The gradients of the tensors between the logits and an output, which a loss reads past."""

import numpy as np
import pytest

import onnx_ops
from onnx_ops import Loss
from tests.training.heads import (
    SIGMOID,
    SOFTMAX,
    compare,
    confident,
    head,
)
from tests.training.models import ctc_batch, noise, run

torch = pytest.importorskip("torch")
F = torch.nn.functional

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("loss", ["bce", "cross-entropy"])
@pytest.mark.parametrize("logarithm", [False, True])
def test_each_tensor_after_the_logits_has_its_true_gradient(loss, logarithm):
    last = "Log" if logarithm else "Identity"
    model = head(f"{SIGMOID if loss == 'bce' else SOFTMAX} m = ReduceMean(p, i0) y = {last}(m)")

    def output(x):
        p = x.sigmoid() if loss == "bce" else x.softmax(1)
        m = p.mean(0, True)
        y = m.log() if logarithm else m + 0
        return y.exp() if logarithm else y, {"p": p, "m": m, "y": y}

    x = confident(22)
    found = compare(model, loss, x, output, wrt=("x", "p", "m", "y"))
    np.testing.assert_allclose(found["p"], output(torch.tensor(x))[1]["p"], atol=1e-6)


def test_the_inner_values_of_a_spelled_out_sigmoid():
    def output(x):
        e = x.exp()
        s = 1 + e
        return e / s, {"e": e, "s": s}

    model = head("e = Exp(x) s = Add(one, e) y = Div(e, s)")
    compare(model, "bce", confident(3), output, wrt=("x", "e", "s"))


def test_a_loss_function_that_also_reads_the_output_itself():
    def loss(model):
        return Loss("cross-entropy")(model) + (model["y"] * model["y"]).sum()

    x, labels = 30 * noise(0, 4, 3), np.array([0, 1, 2, 0])
    model = onnx_ops.gradient(head("y = Softmax(x)", "N,3"), wrt=["x", "y"], loss=loss)
    found = run(model, {"x": x, "labels": labels})
    z = torch.tensor(x).double().requires_grad_()
    y = z.softmax(1)
    expected = F.nll_loss(y.log(), torch.tensor(labels)) + (y * y).sum()
    for name, g in zip("xy", torch.autograd.grad(expected, [z, y]), strict=True):
        np.testing.assert_allclose(found[f"{name}_grad"], g, rtol=1e-4, atol=1e-6)


def ctc_by_recursion(p, labels):
    """PyTorch's own gradient assumes normalised frames, so this is the plain forward algorithm."""
    states = [0, *(x for label in labels for x in (label, 0))]
    alpha = [p[0, s] if i < 2 else 0 for i, s in enumerate(states)]
    for frame in p[1:]:
        alpha = [
            frame[s] * sum(alpha[max(0, i - 1 - (i > 1 and s != states[i - 2])) : i + 1])
            for i, s in enumerate(states)
        ]
    return -sum(alpha[-2:]).log()


@pytest.mark.parametrize(
    ("body", "output", "wrt"),
    [
        ("y = Softmax(x)", lambda x: x.softmax(2), "xy"),
        ("y = LogSoftmax(x)", lambda x: x.log_softmax(2), "xy"),
        ("p = Softmax(x) y = Mul(p, rest)", lambda x: x.softmax(2) * 0.75, "x"),
    ],
)
def test_ctc_of_the_output_as_it_is(body, output, wrt):
    feeds = ctc_batch(0) | {"logits_lengths": np.array([6, 5, 1, 6])}
    feeds["label_lengths"][2] = 2  # too long for one frame
    found = run(onnx_ops.gradient(head(body, "batch,T,5"), wrt=[*wrt], loss="ctc"), feeds)
    x = torch.tensor(feeds["x"]).double().requires_grad_()
    y = output(x)
    p = y.exp() if "Log" in body else y
    losses = [
        ctc_by_recursion(p[b, : feeds["logits_lengths"][b]], feeds["labels"][b, :length])
        for b, length in enumerate(feeds["label_lengths"])
        if b != 2
    ]
    expected = sum(losses) / 4
    np.testing.assert_allclose(found["loss"], expected.item(), rtol=1e-5)
    for name, g in zip(wrt, torch.autograd.grad(expected, [x, y]), strict=False):
        np.testing.assert_allclose(found[f"{name}_grad"], g, rtol=1e-4, atol=1e-5)
