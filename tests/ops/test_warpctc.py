import itertools

import numpy as np
import pytest

import onnx_ops
from onnx_ops import graph, ops
from onnx_ops.ops.ctc import warpctc_linear
from tests.ops.helpers import assert_all_close, assert_close, paddle_cases, run, run_model

pytestmark = pytest.mark.usefixtures("both_paths")

# The two ways in which the graph sums posteriors by class.
CLASS_COUNTS = [7, 150]


def batch(steps, size, classes, longest, spread=1.0, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "logits": (rng.standard_normal((steps, size, classes)) * spread).astype(dtype),
        "labels": rng.integers(1, min(classes, 5), (size, longest)),
        "logits_lengths": np.minimum(rng.integers(steps // 2, steps + 3, size), steps),
        "label_lengths": np.minimum(rng.integers(0, longest + 3, size), longest),
    }


def single(logits, label):
    return {
        "logits": logits[:, None],
        "labels": np.array([label], np.int64),
        "logits_lengths": np.array([len(logits)]),
        "label_lengths": np.array([len(label)]),
    }


def ctc(inputs, name="warpctc", **attrs):
    """The outputs of the gradient file, for a cotangent of ones."""
    size = len(inputs["label_lengths"]) if name == "warpctc" else len(inputs["label_offsets"]) - 1
    return run(name, inputs, cotangent=np.ones((size, 1), inputs["logits"].dtype), **attrs)


def agrees(inputs, tolerance=None):
    found = ctc(inputs)
    assert_all_close(found, ops.warpctc.reference(inputs), tolerance)
    return found


def test_the_reference_sums_every_alignment():
    logits = np.random.default_rng(0).standard_normal((5, 3))
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    totals = {}
    for path in itertools.product(range(3), repeat=5):
        label = tuple(c for c, _ in itertools.groupby(path) if c != 1)
        totals[label] = totals.get(label, 0) + p[range(5), path].prod()
    for label, total in totals.items():
        loss = ops.warpctc.reference(single(logits, label), blank=1)["loss"]
        assert loss.item() == pytest.approx(-np.log(total), rel=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", CLASS_COUNTS)
@pytest.mark.parametrize("spread", [1, 6, 12, 40, 300])
def test_uneven_batches_from_flat_to_confidently_wrong(dtype, classes, spread):
    tolerance = {np.float32: 1e-5 * max(1, spread / 10), np.float64: 1e-9}[dtype]
    for seed, steps in enumerate([1, 15, 29, 30, 31, 120]):
        agrees(batch(steps, 5, classes, 1 + steps // 4, spread, dtype, seed), tolerance)


@pytest.mark.parametrize("seed", range(30))
def test_runs_of_confident_frames(seed):
    """Structured logits, on either side of what each kind of scaling can hold."""
    rng = np.random.default_rng(seed)
    inputs = batch(90, 2, 5, 25, dtype=np.float64, seed=seed)
    favourites = rng.integers(0, 5, (90, 2)).repeat(rng.choice([1, 4, 30]), 0)[:90]
    inputs["logits"] += np.eye(5)[favourites] * rng.choice([5, 15, 30, 45, 70])
    agrees(inputs)


def test_paths_beyond_the_range_of_float64_are_not_lost():
    """Each probability is ordinary, but the label's best path starts with 60 unlikely frames."""
    logits = np.zeros((240, 4), np.float32)
    logits[:60, 2] = logits[60:180, 1] = logits[180:, 2] = 25
    for frames in (logits, logits[::-1]):
        assert agrees(single(frames, [1, 2]))["loss"] > 1000


@pytest.mark.parametrize(
    ("blocks", "weight", "by_column", "by_state"),
    [
        (4, 1.0, True, True),
        (250, 1.0, True, True),
        (4, 1e-11, False, True),
        (4, 1e-60, False, False),
    ],
)
def test_the_linear_domain_knows_when_it_is_exact(blocks, weight, by_column, by_state):
    """Ordinary input must take a fast path, which no result would reveal."""
    row = np.arange(62)[:, None].repeat(2, 1)
    is_label = (row > 0) & (row < 61)
    ratios = [graph.constant(np.tile(is_label * weight, (blocks, 1, 1)))] * warpctc_linear.BLOCK
    shared = (ratios, graph.constant(is_label), graph.constant(row == 1))
    verdicts = {
        "by_column": warpctc_linear.scaled_by_column(*shared, np.float32)[2],
        "by_state": warpctc_linear.scaled_by_state(*shared, graph.constant(is_label), np.float32)[
            2
        ],
    }
    assert run_model(graph.build([], verdicts), {}) == {
        "by_column": by_column,
        "by_state": by_state,
    }


@pytest.mark.parametrize(("steps", "longest", "spread"), [(3000, 60, 1), (2000, 150, 8)])
def test_thousands_of_frames_keep_float32_accuracy(steps, longest, spread):
    inputs = batch(steps, 3, 20, longest, spread) | {"label_lengths": np.array([longest, 0, 9])}
    agrees(inputs, tolerance=2e-5)


@pytest.mark.parametrize("classes", CLASS_COUNTS)
@pytest.mark.parametrize("margin", [20, 40, 200])
def test_a_certain_label_has_no_loss_and_no_gradient(classes, margin):
    logits = np.eye(classes, dtype=np.float32)[[0, 1, 1, 0, 1, 2, 0]] * margin
    found = ctc(single(logits, [1, 1, 2]))
    assert 0 <= found["loss"] < 1e-5
    assert abs(found["warpctcgrad"]).max() < 1e-6


def test_probabilities_are_not_clamped():
    for case in paddle_cases("warpctc"):
        if case.name.startswith("clipped_"):
            found = ctc(case.inputs, **case.attrs)
            assert_all_close(found, ops.warpctc.reference(case.inputs, **case.attrs))
            assert np.any(found["loss"] > case.outputs["loss"] + 1)


@pytest.mark.parametrize("classes", CLASS_COUNTS)
def test_minus_infinity_rules_out_paths(classes):
    inputs = batch(12, 4, classes, 2) | {"logits_lengths": np.full(4, 12)}
    inputs |= {"labels": np.array([[1, 2]] * 4), "label_lengths": np.full(4, 2)}
    logits = inputs["logits"]
    logits[:, 0, 5] = logits[:6, 1, 1] = logits[:, 2, 0] = logits[:, 3, 2] = -np.inf
    found = agrees(inputs)
    assert np.isfinite(found["loss"][:3]).all()
    assert found["loss"][3] == np.inf
    assert not found["logits_grad"][:, 3].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", CLASS_COUNTS)
def test_padding_is_ignored_and_a_nan_elsewhere_stays_in_its_sequence(classes, dtype):
    inputs = batch(9, 3, classes, 3, dtype=dtype)
    inputs |= {"logits_lengths": np.array([9, 6, 5]), "label_lengths": np.array([3, 1, 2])}
    clean = ctc(inputs)
    inputs["logits"][6:, 1], inputs["logits"][5:, 2] = np.nan, np.inf
    inputs["labels"][1, 1:] = -7, 10**12
    assert_all_close(ctc(inputs), clean, tolerance=0)

    inputs["logits"][2, 2, 3] = np.nan
    found = ctc(inputs)
    assert np.isnan(found["loss"][2]) and np.isnan(found["logits_grad"][2, 2]).all()
    assert not found["logits_grad"][5:, 2].any()
    assert_close(found["loss"][:2], clean["loss"][:2])
    assert_close(found["logits_grad"][:, :2], clean["logits_grad"][:, :2])


@pytest.mark.parametrize("classes", [1, *CLASS_COUNTS])
@pytest.mark.parametrize(("steps", "size", "longest"), [(4, 2, 0), (0, 2, 0), (0, 2, 3), (4, 0, 3)])
def test_empty_axes(steps, size, longest, classes):
    inputs = batch(steps, size, 7, longest)
    inputs["logits"] = np.ones((steps, size, classes), np.float32)
    inputs["label_lengths"] *= classes > 4
    assert agrees(inputs)["logits_grad"].shape == (steps, size, classes)


@pytest.mark.parametrize(
    ("logits_offsets", "label_offsets"),
    [([0, 3, 5], [0, 0, 0]), ([0, 0, 0], [0, 0, 0]), ([0, 0, 4], [0, 1, 2]), ([0], [0])],
)
def test_empty_ragged_sequences(logits_offsets, label_offsets):
    inputs = {
        "logits": np.random.default_rng(0).standard_normal((logits_offsets[-1], 3), np.float32),
        "logits_offsets": np.array(logits_offsets),
        "labels": np.ones(label_offsets[-1], np.int64),
        "label_offsets": np.array(label_offsets),
    }
    found = ctc(inputs, "warpctc_ragged", norm_by_times=True)
    assert_all_close(found, ops.warpctc_ragged.reference(inputs))
    assert found["logits_grad"].shape == inputs["logits"].shape
    assert np.isfinite(found["logits_grad"]).all()


def test_norm_by_times_scales_only_the_gradient_even_without_frames():
    inputs = batch(6, 3, 7, 2) | {"logits_lengths": np.array([6, 0, 4])}
    plain, normed = ctc(inputs), ctc(inputs, norm_by_times=True)
    scaled = plain["logits_grad"] / np.float32([6, 1, 4])[:, None]
    assert_all_close(normed, plain | {"logits_grad": scaled})


@pytest.mark.parametrize("classes", CLASS_COUNTS)
def test_static_sizes_and_int32_labels(classes):
    inputs = batch(10, 3, classes, 3)
    inputs["labels"] = inputs["labels"].astype(np.int32)
    tensors = [graph.input(name, x.dtype, x.shape) for name, x in inputs.items()]
    loss, _ = ops.warpctc(*tensors)
    (gradient,) = onnx_ops.autodiff.gradients(loss, tensors[:1])
    model = graph.build(tensors, {"loss": loss, "warpctcgrad": gradient})
    assert_all_close(run_model(model, inputs), ops.warpctc.reference(inputs))


def test_warpctc_grad_serves_the_ragged_layout_too():
    inputs = ops.warpctc_ragged_grad.sample()
    found = run_model(onnx_ops.export_op("warpctc_grad", inputs), inputs)
    assert_all_close(found, ops.warpctc_ragged_grad.reference(inputs))


def test_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    inputs = batch(50, 4, 9, 12, dtype=np.float64)
    logits, *rest = map(torch.from_numpy, inputs.values())
    log_p = logits.requires_grad_().log_softmax(2)
    loss = torch.nn.functional.ctc_loss(log_p, *rest, reduction="none", zero_infinity=True)
    loss.sum().backward()
    expected = {"loss": loss.detach().numpy()[:, None], "logits_grad": logits.grad.numpy()}
    assert_all_close(ctc(inputs), expected)
