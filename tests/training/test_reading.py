"""What a loss takes an output to hold, against PyTorch in float64."""

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import InputError, Loss, Trainer
from tests.training.models import ctc_batch, noise, parse, run

torch = pytest.importorskip("torch")
F = torch.nn.functional

pytestmark = pytest.mark.filterwarnings("error")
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
