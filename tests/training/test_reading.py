"""What a loss takes an output to hold, against PyTorch in float64."""

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import InputError, Loss, Trainer
from tests.training.heads import (
    LOG_SOFTMAX,
    SIGMOID,
    SOFTMAX,
    SPELLED,
    TAILS,
    branches,
    compare,
    confident,
    head,
    with_tail,
)
from tests.training.models import ctc_batch, noise, parse, run

torch = pytest.importorskip("torch")
F = torch.nn.functional

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("tail", TAILS)
def test_bce_behind_a_sigmoid(tail):
    compare(
        with_tail(SIGMOID, tail),
        "bce",
        confident(22),
        lambda x: TAILS[tail][1](x.sigmoid(), (x * 0.75).sigmoid()),
    )


@pytest.mark.parametrize("tail", TAILS)
def test_cross_entropy_behind_a_softmax(tail):
    compare(
        with_tail(SOFTMAX, tail),
        "cross-entropy",
        confident(40 if tail in ("linear", "window") else 150),
        lambda x: TAILS[tail][1](x.softmax(1), (x * 0.75).softmax(1)),
    )


@pytest.mark.parametrize("tail", "mean sum halved slice linear if".split())
def test_cross_entropy_behind_a_log_softmax(tail):
    compare(
        with_tail(LOG_SOFTMAX, tail),
        "cross-entropy",
        confident(50),
        lambda x: TAILS[tail][1](x.log_softmax(1), (x * 0.75).log_softmax(1)).exp(),
    )


@pytest.mark.parametrize(
    ("body", "output"),
    [
        (f"{SPELLED} y = Identity(p)", lambda x: x.softmax(1)),
        (f"{SPELLED} y = Log(p)", lambda x: x.softmax(1)),
        (f"{LOG_SOFTMAX} y = Exp(p)", lambda x: x.softmax(1)),
        ("s = ReduceLogSumExp(x, i1) y = Sub(x, s)", lambda x: x.softmax(1)),
        (f"{SOFTMAX} a = Add(p, eps) y = Log(a)", lambda x: x.softmax(1) + 1e-7),
        (f"{SOFTMAX} y = Clip(p, eps, one)", lambda x: x.softmax(1).clamp(1e-7)),
        (f"{SOFTMAX} y = Clip(p, zero, one)", lambda x: x.softmax(1)),
        (f"{SOFTMAX} a = Max(eps, p) y = Log(a)", lambda x: x.softmax(1).clamp(1e-7)),
        (
            f"{SIGMOID} s = ReduceSum(p, i1) y = Div(p, s)",
            lambda x: F.normalize(x.sigmoid(), 1, 1, 0),
        ),
        (
            f"{SIGMOID} y = LpNormalization<p=1, axis=1>(p)",
            lambda x: F.normalize(x.sigmoid(), 1, 1, 0),
        ),
        (
            "z = Slice(x, i0, i1, i1) p = Sigmoid(z) q = Sub(one, p) y = Concat<axis=1>(q, p)",
            lambda x: torch.cat([-x[:, :1], x[:, :1]], 1).sigmoid(),
        ),
        (
            f"{SOFTMAX} z = Slice(x, i0, i1, i1) g = Softmax(z) m = Mul(g, p) y = ReduceSum(m, i2)",
            lambda x: (x.softmax(1) * x[:, :1].softmax(2)).sum(2, True),
        ),
        (branches("u = Softmax<axis=1>(x)", "v = Softmax<axis=1>(x)"), lambda x: x.softmax(1)),
    ],
)
def test_other_ways_to_a_distribution(body, output):
    compare(head(body), "cross-entropy", confident(150), output)


@pytest.mark.parametrize(
    ("body", "spread", "output"),
    [
        (f"{SIGMOID} y = Sub(one, p)", 22, lambda x: (-x).sigmoid()),
        (
            f"{SIGMOID} s = Shape(p) o = Expand(one, s) y = Sub(o, p)",
            22,
            lambda x: (-x).sigmoid(),
        ),
        (
            f"{SIGMOID} m = ReduceMean(p, i1) s = Shape(p) o = Expand(one, s) y = Sub(o, m)",
            3,
            lambda x: (-x).sigmoid().mean(1, True).expand(2, 3, 4),
        ),
        (
            f"{SIGMOID} t = Transpose<perm=[0,2,1]>(x) a = Softmax(t) y = MatMul(a, p)",
            3,
            lambda x: x.mT.softmax(2) @ x.sigmoid(),
        ),
        (f"{SIGMOID} y = Log(p)", 22, torch.sigmoid),
        ("n = Neg(x) s = Softplus(n) y = Neg(s)", 22, torch.sigmoid),
        ("n = Neg(x) e = Exp(n) s = Add(one, e) y = Reciprocal(s)", 22, torch.sigmoid),
        ("e = Exp(x) s = Add(one, e) y = Div(e, s)", 22, torch.sigmoid),
        ("t = Tanh(x) s = Add(t, one) y = Div(s, two)", 2, lambda x: (2 * x).sigmoid()),
        ("y = HardSigmoid(x)", 2, lambda x: x / 5 + 0.5),
        (f"{SIGMOID} y = Mul(p, p)", 22, lambda x: x.sigmoid() ** 2),
        (f"{SIGMOID} y = Clip(p, quarter, rest)", 3, lambda x: x.sigmoid().clamp(0.25, 0.75)),
        (
            f"{SIGMOID} y = Pad(p, pads, quarter)",
            22,
            lambda x: F.pad(x.sigmoid(), [1, 0], value=0.25),
        ),
        (f"{SIGMOID} a = Mul(p, quarter) y = Add(a, quarter)", 22, lambda x: (x.sigmoid() + 1) / 4),
        (f"{SOFTMAX} y = Slice(p, i1, i2, i1)", 12, lambda x: x.softmax(1)[:, 1:2]),
        (f"{SPELLED} y = Slice(p, i1, i2, i1)", 12, lambda x: x.softmax(1)[:, 1:2]),
        (
            "y = Scan<num_scan_inputs=1, body = b (float[3,4] r) => (float[3,4] s) "
            "{ s = Sigmoid(r) }>(x)",
            3,
            torch.sigmoid,
        ),
    ],
)
def test_other_ways_to_a_probability(body, spread, output):
    compare(head(body), "bce", confident(spread), output)


@pytest.mark.parametrize(
    "body",
    [
        f"{SIGMOID} y = Mul(x, p)",
        f"{SIGMOID} y = MatMul(p, w)",
        "p = Softmax(x) h = MatMul(p, w) y = Add(h, x)",
        "h = MatMul(x, w) m = ReduceMean(h, i2) p = Sigmoid(m) y = Mul(p, h)",
        "h = MatMul(x, w) t = Tanh(h) p = Sigmoid(x) y = Mul(p, t)",
        f"{SIGMOID} a = Mul(p, gain) y = Add(a, gain)",
        "t = Tanh(x) y = Mul(t, two)",
        "m = Cast<to=1>(yes) n = Sub(one, m) h = MatMul(x, w) y = Sub(h, n)",
    ],
)
def test_a_hidden_activation_says_nothing(body):
    model = head(body, w=noise(0, 4, 4), gain=noise(1, 4))
    x, targets = noise(2, 2, 3, 4), np.float32(noise(3, 2, 3, 4) > 0)
    z = torch.tensor(run(model, {"x": x})["y"])
    found = run(onnx_ops.gradient(model, wrt="x", loss="bce"), {"x": x, "targets": targets})
    expected = F.binary_cross_entropy_with_logits(z, torch.tensor(targets))
    np.testing.assert_allclose(found["loss"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        branches("u = Sigmoid(x)", "v = Identity(x)"),
        f"{SIGMOID} y = Concat<axis=1>(x, p)",
        f"{SIGMOID} y = Mul(p, two)",
        f"{SIGMOID} y = ReduceSum(p, i1)",
        f"{SIGMOID} y = Sin(p)",
        f'{SIGMOID} y = Resize<mode="cubic">(p, , scales)',
    ],
)
def test_mixed_evidence_is_a_question(body):
    with pytest.raises(InputError, match=r"cannot tell whether 'y'.*--reads"):
        onnx_ops.gradient(head(body), wrt="x", loss="bce")


def test_a_mask_from_outside_is_a_question():
    text = "g (float[N,3] x, float[N,3] mask) => (float[N,3] y) { p = Sigmoid(x) y = Mul(p, mask) }"
    with pytest.raises(InputError, match="--reads"):
        onnx_ops.gradient(parse(text), wrt="x", loss="bce")


@pytest.mark.parametrize("body", [f"{LOG_SOFTMAX} y = Div(p, two)", f"{LOG_SOFTMAX} y = Add(p, x)"])
def test_scores_made_from_log_probabilities_are_logits_with_a_warning(body):
    with pytest.warns(UserWarning, match="read as logits.*--reads"):
        compare(
            head(body),
            Loss("cross-entropy", class_axis=1),
            confident(3),
            lambda x: (x / 2 if "Div" in body else 2 * x).softmax(1),
        )


@pytest.mark.parametrize(
    ("body", "reads", "output"),
    [
        (f"{SIGMOID} y = Identity(p)", "logits", lambda x: x.sigmoid().sigmoid()),
        (f"{SIGMOID} y = Sin(p)", "probabilities", lambda x: x.sigmoid().sin()),
        ("y = Softmax<axis=1>(x)", "probabilities", lambda x: x.softmax(1)),
        ("a = Abs(x) y = Neg(a)", "log-probabilities", lambda x: (-x.abs()).exp()),
    ],
)
def test_the_stated_kind_wins(body, reads, output):
    compare(head(body), Loss("bce", reads=reads), confident(3), output)


@pytest.mark.parametrize("name", ["bce", "dice"])
@pytest.mark.parametrize(
    ("reads", "value"),
    [("probabilities", -0.5), ("probabilities", 1.5), ("log-probabilities", 0.5)],
)
def test_values_out_of_range_stop_the_run(name, reads, value):
    model = head("y = MatMul(x, w)", "N,1", w=np.float32([[1, 1]]))
    trainer = Trainer(model, loss=Loss(name, reads=reads), threads=1)
    with pytest.raises(InputError, match=f"y is read as {reads}, but holds values"):
        trainer.step({"x": np.float32([[value]]), "targets": np.zeros((1, 2))})


def test_a_bad_kind_is_refused():
    with pytest.raises(InputError, match="Did you mean 'probabilities'"):
        Loss("bce", reads="probability")


def test_sigmoids_are_no_distribution():
    with pytest.raises(InputError, match="Use bce"):
        onnx_ops.gradient(with_tail(SIGMOID, "mean"), wrt="x", loss="cross-entropy")


def test_the_decoder_reads_as_the_loss_does():
    model = head("p = Softmax(x) y = Mean(p, p)", "batch,T,5")
    x = ctc_batch(0)["x"]
    decoders = [
        (onnx_ops.append_decoder(model, beam_width=4), x),
        (onnx_ops.append_decoder(head("y = Identity(x)", "batch,T,5"), beam_width=4), x),
        (
            onnx_ops.append_decoder(
                head("y = Identity(x)", "batch,T,5"), beam_width=4, reads="probabilities"
            ),
            run(model, {"x": x})["y"],
        ),
    ]
    first, *others = (
        onnx_ops.session(decoder, threads=1).run(["scores"], {"x": given})[0]
        for decoder, given in decoders
    )
    np.testing.assert_allclose(others, [first, first], rtol=1e-5)


def test_a_fused_sigmoid():
    model = head('y = com.microsoft.FusedGemm<activation="Sigmoid">(x, w)', "N,4", w=noise(0, 4, 2))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    w = torch.tensor(noise(0, 4, 2)).double()
    compare(model, "bce", 8 * noise(1, 5, 4), lambda x: (x @ w).sigmoid())


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("family", ["perceptron", "logistic", "one-vs-rest"])
def test_scikit_learn_classifiers(family, classes):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.linear_model import LogisticRegression, SGDClassifier
    from sklearn.neural_network import MLPClassifier

    estimator = {
        "perceptron": MLPClassifier([4], tol=1, random_state=0),
        "logistic": LogisticRegression(),
        "one-vs-rest": SGDClassifier("log_loss", alpha=1, random_state=0),
    }[family]
    x = noise(0, 30, 3)
    labels = x[:, :classes].argmax(1)
    p = estimator.fit(x, labels).predict_proba(x)
    # This export divides by a sum that it first patches where it is 0, which proves no range.
    reads = "probabilities" if (family, classes) == ("one-vs-rest", 3) else None
    loss = Loss("cross-entropy", reads=reads)
    model = onnx_ops.gradient(skl2onnx.to_onnx(estimator, x), wrt="X", loss=loss)
    found = run(model, {"X": x, "labels": labels})
    np.testing.assert_allclose(found["loss"], -np.log(p[range(30), labels]).mean(), rtol=1e-5)
