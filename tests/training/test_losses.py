import json
from dataclasses import fields

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import InputError, Loss, Trainer
from tests.training.models import classifier, command, ctc_batch, noise, parse, run, tagger

torch = pytest.importorskip("torch")
F = torch.nn.functional


def head(body, before="N,C", after=None, opset=18):
    return parse(f"g (float[{before}] x) => (float[{after or before}] y) {{ {body} }}", opset)


def assert_matches(model, loss, feeds, reference):
    found = run(onnx_ops.gradient(model, wrt="x", loss=loss), feeds)
    tensors = {name: torch.tensor(array) for name, array in feeds.items()}
    tensors["x"] = x = tensors["x"].double().requires_grad_()
    expected = reference(**tensors)
    expected.backward()
    np.testing.assert_allclose(found["loss"], expected.item(), rtol=1e-5)
    np.testing.assert_allclose(found["x_grad"], x.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Identity(x)", 18),
        ("p = Softmax(x) y = Identity(p)", 11),
        ("y = LogSoftmax(x)", 18),
        ("p = Softmax(x) y = Log(p)", 18),
        ("f = Flatten(x) p = Softmax(f) s = Shape(x) y = Reshape(p, s)", 13),
    ],
)
def test_cross_entropy_reads_the_logits(body, opset):
    # Most of these probabilities are 0 in float32.
    feeds = {"x": 200 * noise(0, 5, 4), "labels": np.array([0, 1, 2, 3, 0])}
    assert_matches(
        head(body, opset=opset),
        "cross-entropy",
        feeds,
        lambda x, labels: F.cross_entropy(x, labels),
    )


@pytest.mark.parametrize(
    ("body", "axis"),
    [
        ("y = Softmax<axis=1>(x)", None),
        ("y = Identity(x)", -2),
        ("t = Transpose<perm=[0,2,1]>(x) p = Softmax(t) y = Transpose<perm=[0,2,1]>(p)", None),
    ],
)
def test_cross_entropy_options(body, axis):
    loss = Loss("cross-entropy", class_axis=axis, ignore_index=255, label_smoothing=0.2)
    feeds = {"x": noise(0, 2, 4, 3), "labels": np.array([[0, 255, 3], [255, 1, 2]])}
    assert_matches(
        head(body, "N,C,L"),
        loss,
        feeds,
        lambda x, labels: F.cross_entropy(x, labels, ignore_index=255, label_smoothing=0.2),
    )


def test_a_batch_of_ignored_labels_has_no_loss():
    model = onnx_ops.gradient(classifier(), loss="cross-entropy")
    found = run(model, {"x": noise(0, 2, 4), "labels": np.full(2, -100)})
    assert found["loss"] == 0
    assert not found["w1_grad"].any()


def test_bce_is_exact_at_zero_and_in_the_tails():
    feeds = {"x": np.float32([[0, 0, -150, 150, 0.3]]), "targets": np.float32([[0, 1, 1, 0, 0.4]])}
    assert_matches(
        head("y = Sigmoid(x)"),
        "bce",
        feeds,
        lambda x, targets: F.binary_cross_entropy_with_logits(x, targets.double()),
    )


def test_mse_reads_the_output_itself():
    feeds = {"x": noise(0, 3, 2), "targets": noise(1, 3, 2)}
    assert_matches(
        head("y = Sigmoid(x)"),
        "mse",
        feeds,
        lambda x, targets: F.mse_loss(x.sigmoid(), targets.double()),
    )


def test_the_models_own_scalar():
    model = head("y = ReduceSumSquare(x)", after="1,1")
    assert_matches(model, "y", {"x": noise(0, 3, 2)}, lambda x: (x * x).sum())


@pytest.mark.parametrize("frames", [None, [6, 5, 1, 6]])
@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("batch,U,5", {}),
        ("time,U,5", {}),
        ("U,V,5", {"layout": "batch-first", "blank": -1}),
        ("U,V,5", {"layout": "time-first"}),
    ],
)
def test_ctc(axes, options, frames):
    batch_first = "batch" in axes + options.get("layout", "")
    blank = options.get("blank", 0) % 5
    feeds = ctc_batch(0)
    feeds["labels"] -= blank == 4
    feeds["label_lengths"][2] = 2  # too long for one frame
    feeds["x"] = feeds["x"] if batch_first else feeds["x"].swapaxes(0, 1).copy()
    feeds |= {"logits_lengths": np.array(frames)} if frames else {}

    def reference(x, labels, label_lengths, logits_lengths=(6,) * 4):
        log_p = (x.swapaxes(0, 1) if batch_first else x).log_softmax(2)
        lengths = torch.as_tensor(logits_lengths)
        return F.ctc_loss(log_p, labels, lengths, label_lengths, blank, "none", True).mean()

    assert_matches(head("y = Softmax(x)", axes), Loss("ctc", **options), feeds, reference)


@pytest.mark.parametrize(
    ("name", "batch_axis"), [("ppocrv4_rec", 0), ("crnn", 1), ("deepspeech2", 0), ("conformer", 0)]
)
def test_real_recognisers_need_no_layout(corpus_model, name, batch_axis):
    path = corpus_model(name)
    with np.load(path.with_name("case.npz")) as case:
        feeds = {key[3:]: case[key] for key in case if key.startswith("in/")}
    size = len(next(iter(feeds.values())))
    labels, lengths = np.tile([3, 5], (size, 1)), np.full(size, 2)
    model = onnx_ops.gradient(path, wrt=list(onnx_ops.parameters(path))[-1], loss="ctc")
    found = run(model, feeds | {"labels": labels, "label_lengths": lengths})
    scores = torch.tensor(next(iter(found.values()))).double().movedim(batch_axis, 1)
    log_p = (scores.log() if name == "ppocrv4_rec" else scores).log_softmax(2)
    expected = F.ctc_loss(log_p, torch.tensor(labels), [len(log_p)] * size, [2] * size, 0, "none")
    np.testing.assert_allclose(found["loss"], expected.mean(), rtol=1e-4)


def test_frame_counts_can_come_from_the_model():
    text = """g (float[B,T,5] x, int32[B] n) => (float[B,T,5] y, int32[B] m)
        { y = Softmax(x) m = Abs(n) }"""
    feeds, frames = ctc_batch(0) | {"n": np.int32([6, 5, 5, 6])}, np.array([6, 5, 5, 6])
    own, fed = (
        onnx_ops.gradient(parse(text), wrt="x", loss=x)
        for x in (Loss("ctc", logits_lengths="m"), "ctc")
    )
    assert (
        run(own, feeds)["loss"]
        == run(fed, feeds | {"logits_lengths": frames})["loss"]
        != run(fed, feeds)["loss"]
    )


@pytest.mark.parametrize(
    ("model", "loss", "message"),
    [
        (tagger(("a", "c")), "ctc", "batch-first or time-first"),
        (tagger(("time", "frames")), "ctc", "batch-first or time-first"),
        (classifier(), "ctc", "a batch, a time and a class axis"),
        (head("y = Relu(x)", "N,4,4"), "cross-entropy", "which axis"),
        (head("y = Softmax(x)", "N,4,4", opset=11), "cross-entropy", "one whole axis"),
        (classifier(), Loss("cross-entropy", class_axis=0), "runs along axis 1"),
        (head("y = Sigmoid(x)"), "cross-entropy", "Use bce"),
        (classifier(), "bce", "Use cross-entropy"),
        (classifier(), "cross_entropy", "Did you mean 'cross-entropy'"),
        (classifier(), "y", "not a scalar"),
    ],
)
def test_what_is_unclear_is_refused(model, loss, message):
    with pytest.raises(InputError, match=message):
        onnx_ops.gradient(model, wrt="x", loss=loss)


def test_an_option_of_another_loss_is_refused():
    with pytest.raises(InputError, match="no option `label_smoothing`"):
        Loss("ctc", label_smoothing=0.1)


@pytest.mark.parametrize(
    ("loss", "feeds", "message"),
    [
        ("cross-entropy", {"labels": np.array([0, -1])}, "class that the model does not have"),
        ("cross-entropy", {"labels": np.array([0, 3])}, "class that the model does not have"),
        ("cross-entropy", {"labels": np.array([0])}, "labels does not fit"),
        ("mse", {"targets": noise(0, 2, 1)}, "targets does not fit"),
        ("bce", {"targets": np.full((2, 3), 255, np.float32)}, "from 0 to 1"),
        ("dice", {"targets": np.full((2, 3), 255, np.float32)}, "from 0 to 1"),
        ("huber", {"targets": noise(0, 1, 3)}, "targets does not fit"),
        (Loss("cross-entropy", soft_labels=True), {"labels": noise(0, 2, 3)}, "from 0 to 1"),
        (
            Loss("cross-entropy", class_weights=[1, 2]),
            {"labels": np.array([0, 1])},
            "one weight for",
        ),
    ],
)
def test_bad_values_fail_on_a_plain_session(loss, feeds, message):
    model = onnx_ops.gradient(head("y = Identity(x)"), wrt="x", loss=loss)
    with pytest.raises(Exception, match=message):
        run(model, {"x": noise(0, 2, 3), **feeds})


def dice_of(p, targets, summed, smooth=1.0):
    overlap = 2 * (p * targets).sum(summed) + smooth
    return (1 - overlap / (p.sum(summed) + targets.sum(summed) + smooth)).mean()


WEIGHTS = [0.5, 2.0, 0.0]
PIXELS = np.random.default_rng(0).integers(0, 3, (7, 4))
SHARES = torch.tensor(noise(1, 7, 3, 4)).softmax(1).numpy()
HARD = {"labels": np.where(noise(2, 7, 4) > 1, -100, PIXELS)}
MASKS = {"targets": np.float32(PIXELS[:, None] == np.arange(3)[:, None])}
REALS = {"targets": noise(3, 7, 3, 4)}


def entropy_of(**options):
    weight = torch.tensor(WEIGHTS).double() if options.pop("weighted", False) else None
    return lambda z, labels: F.cross_entropy(z, labels, weight, **options)


# The flags of a loss, the model's last node, the goals, and the loss of the logits `z`.
CASES = [
    ("l1", "Identity", REALS, F.l1_loss),
    ("huber", "Identity", REALS, F.huber_loss),
    ("huber --delta 0.3", "Tanh", REALS, lambda z, t: F.huber_loss(z.tanh(), t, delta=0.3)),
    ("dice", "Identity", MASKS, lambda z, t: dice_of(z.sigmoid(), t, (1, 2))),
    ("dice --smooth 0.1", "Sigmoid", MASKS, lambda z, t: dice_of(z.sigmoid(), t, (1, 2), 0.1)),
    ("dice --class-axis 1", "Sigmoid", MASKS, lambda z, t: dice_of(z.sigmoid(), t, 2)),
    ("dice --class-axis 1", "Identity", MASKS, lambda z, t: dice_of(z.softmax(1), t, 2)),
    ("dice", "Softmax<axis=1>", MASKS, lambda z, t: dice_of(z.softmax(1), t, 2)),
    ("dice", "LogSoftmax<axis=1>", MASKS, lambda z, t: dice_of(z.softmax(1), t, 2)),
    (
        "bce --reads logits",
        "Sigmoid",
        MASKS,
        lambda z, t: F.binary_cross_entropy(z.sigmoid().sigmoid(), t),
    ),
    ("cross-entropy --class-weights 0.5,2,0", "Softmax<axis=1>", HARD, entropy_of(weighted=True)),
    (
        "cross-entropy --class-weights 0.5,2,0 --label-smoothing 0.2 --class-axis 1",
        "Identity",
        HARD,
        entropy_of(weighted=True, label_smoothing=0.2),
    ),
    ("cross-entropy --soft-labels", "Softmax<axis=1>", {"labels": SHARES}, entropy_of()),
    (
        "cross-entropy --soft-labels --class-weights 0.5,2,0 --label-smoothing 0.2",
        "LogSoftmax<axis=1>",
        {"labels": SHARES},
        entropy_of(weighted=True, label_smoothing=0.2),
    ),
]


@pytest.mark.parametrize(("flags", "last", "goals", "reference"), CASES)
def test_value_gradient_and_evaluation(flags, last, goals, reference, tmp_path):
    text = f"g (float[N,3,4] x) => (float[N,3,4] y) {{ z = MatMul(x, w) y = {last}(z) }}"
    model, data = parse(text, w=noise(4, 4, 4)), {"x": noise(5, 7, 3, 4), **goals}
    w = torch.tensor(noise(4, 4, 4)).double().requires_grad_()
    goal = torch.tensor(*goals.values())
    z = torch.tensor(data["x"]).double() @ w
    expected = reference(z, goal.double() if goal.is_floating_point() else goal)
    expected.backward()

    onnx.save(model, tmp_path / "m")
    assert command("grad", tmp_path / "m", "-o", tmp_path / "g", "--loss", *flags.split()) == 0
    found = run(tmp_path / "g", data)
    np.testing.assert_allclose(found["loss"], expected.item(), rtol=1e-5)
    np.testing.assert_allclose(found["w_grad"], w.grad, rtol=1e-4, atol=1e-6)

    recorded = {entry.key: entry.value for entry in onnx.load(tmp_path / "g").metadata_props}
    options = json.loads(recorded["onnx_ops.loss"])
    loss = Loss(**{option.name: options[option.name] for option in fields(Loss)})
    uneven = [{name: x[cut] for name, x in data.items()} for cut in (np.s_[:2], np.s_[2:])]
    scores = Trainer(model, loss=loss, threads=1).evaluate(uneven)
    np.testing.assert_allclose(scores["loss"], expected.item(), rtol=1e-5)
    if "labels" in goals:
        classes = goal.argmax(1) if loss.soft_labels else goal
        hits = (z.argmax(1) == classes)[classes >= 0]
        assert scores["accuracy"] == pytest.approx(hits.double().mean().item())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("huber", {"delta": 0}, "delta"),
        ("huber", {"delta": float("nan")}, "delta"),
        ("dice", {"smooth": -1}, "smooth"),
        ("dice", {"class_axis": 0}, "the batch"),
        ("dice", {"class_axis": 2}, "has 2 axes"),
        ("dice", {"class_axis": 1.5}, "whole number"),
        ("l1", {"delta": 2}, "no option `delta`"),
        ("mse", {"reads": "logits"}, "no option `reads`"),
        ("cross-entropy", {"class_weights": [1, 2]}, "2 class weights for 3 classes"),
        ("cross-entropy", {"class_weights": [1, -2, 1]}, "class_weights"),
        ("cross-entropy", {"class_weights": [0, 0, 0]}, "above 0"),
        ("cross-entropy", {"class_weights": "balanced"}, "a number for each class"),
        ("cross-entropy", {"soft_labels": True, "ignore_index": 0}, "has no use"),
        ("cross-entropy", {"soft_labels": "no"}, "True or False"),
        ("cross-entropy", {"label_smoothing": "0.1"}, "label_smoothing"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        onnx_ops.gradient(head("y = Identity(x)", "N,3"), wrt="x", loss=Loss(name, **options))


@pytest.mark.parametrize(
    ("flags", "goals", "message"),
    [
        ("dice", {"targets": np.full((9, 3), 255.0)}, "targets[0, 0] is 255"),
        ("bce", {"targets": np.full((9, 3), np.nan)}, "targets[0, 0] is nan"),
        ("cross-entropy --soft-labels", {"labels": -np.eye(9, 3)}, "labels[0, 0] is -1"),
        ("cross-entropy --class-weights 1,a", {}, "--class-weights takes numbers"),
    ],
)
def test_train_refuses_bad_goals_before_the_first_step(flags, goals, message, tmp_path, capsys):
    model, data = tmp_path / "m", tmp_path / "d.npz"
    onnx.save(
        parse("g (float[N,3] x) => (float[N,3] y) { y = MatMul(x, w) }", w=noise(0, 3, 3)), model
    )
    np.savez(data, x=noise(1, 9, 3), **goals)
    assert (
        command("train", model, "--data", data, "-o", tmp_path / "t", "--loss", *flags.split()) == 2
    )
    assert message in capsys.readouterr().err
