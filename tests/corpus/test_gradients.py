"""Every weight of each real model, against autograd in float64."""

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops.graph.schemas import FUSED_DOMAIN
from tests.corpus import LARGE, SMALL

torch = pytest.importorskip("torch")
from tests.corpus.torch_reference import TorchGraph  # noqa: E402


def _slow_if_published(name):
    return pytest.param(name, marks=[pytest.mark.slow] * name.startswith("ppocr"))


def read_case(path):
    with np.load(path.with_name("case.npz")) as case:
        feeds = {key.removeprefix("in/"): case[key] for key in case if key.startswith("in/")}
        (key,) = (key for key in case if key.startswith("cotangent/"))
        return feeds, key.removeprefix("cotangent/"), case[key]


def run(model, feeds, provider):
    session = onnx_ops.session(model, provider)
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, feeds), strict=True))


def without_forward_kernels(model):
    """A copy in which only the backward pass has native kernels."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    forward = ("Attention", "DepthwiseConv", "ScaledHardSwish")
    for node in copy.graph.node:
        if node.op_type.partition("__")[0] in forward and node.domain == FUSED_DOMAIN:
            node.op_type += "Plain"
    for function in copy.functions:
        function.name += "Plain" * (function.name.partition("__")[0] in forward)
    return copy


def relative_errors(results, expected):
    # An attention key's bias has gradient zero, so it is measured against the typical tensor.
    typical = np.median([np.linalg.norm(g) for g in expected.values()])
    return {
        name: np.linalg.norm(results[f"{name}_grad"] - g) / max(np.linalg.norm(g), 1e-3 * typical)
        for name, g in expected.items()
    }


def assert_close(errors):
    worst = max(errors, key=errors.get)
    median = np.median(list(errors.values()))
    print(f"{len(errors)} weights: median {median:.1e}, worst {errors[worst]:.1e} in {worst}")
    assert median < 1e-3
    assert errors[worst] < 2e-2, worst


def assert_close_despite_kinks(model, feeds, provider, expected):
    """For the recogniser, where an activation that rounds across a kink moves a scalar's gradient.

    Changing the input's last bits does so by up to 6%, with or without kernels. So the scalars are
    held as one vector, and each on its own only with the CPU's plain forward pass.
    """
    results, scalars = run(model, feeds, provider), [k for k, g in expected.items() if g.size == 1]
    results["scalars_grad"] = np.array([results[f"{name}_grad"].item() for name in scalars])
    joined = {name: g for name, g in expected.items() if g.size > 1}
    joined["scalars"] = np.array([expected[name].item() for name in scalars])
    assert_close(relative_errors(results, joined))
    assert_close(relative_errors(run(without_forward_kernels(model), feeds, "cpu"), expected))


@pytest.mark.parametrize("name", [_slow_if_published(name) for name in SMALL + LARGE])
def test_every_weight(name, corpus_model, provider):
    path = corpus_model(name)
    feeds, output, cotangent = read_case(path)
    reference = TorchGraph(path)
    model = onnx_ops.gradient(path, wrt=reference.weights)
    onnx.checker.check_model(model, full_check=True)
    expected = reference.gradients(feeds, output, cotangent, reference.weights)
    feeds = {**feeds, f"{output}_grad": cotangent}
    if name == "ppocrv4_rec":
        assert_close_despite_kinks(model, feeds, provider, expected)
    else:
        assert_close(relative_errors(run(model, feeds, provider), expected))


@pytest.mark.parametrize(("batch", "width"), [(2, 192), (1, 104)])
@pytest.mark.slow
def test_ctc_loss_on_the_published_recogniser(batch, width, corpus_model, provider):
    path = corpus_model("ppocrv4_rec")
    image = read_case(path)[0]["x"][:batch, :, :, :width]
    labels = np.random.default_rng(0).integers(1, 6625, (batch, 6))
    lengths = np.array([6, 4][:batch])
    feeds = {"x": image, "labels": labels, "label_lengths": lengths}
    model = onnx_ops.gradient(path, loss="ctc")
    results = run(model, feeds, provider)

    reference = TorchGraph(path)
    leaves = [reference.values[name].requires_grad_() for name in reference.weights]
    logits_name = next(ins[0] for op, ins, *_ in reversed(reference.nodes) if op == "Softmax")
    log_probs = reference.run({"x": image})[logits_name].log_softmax(-1).transpose(0, 1)
    frames = [len(log_probs)] * batch
    loss = torch.nn.functional.ctc_loss(
        log_probs, torch.tensor(labels), frames, lengths.tolist(), reduction="none"
    ).mean()
    grads = torch.autograd.grad(loss, leaves)
    assert len(leaves) == 222
    np.testing.assert_allclose(results["loss"], loss.item(), rtol=1e-4)
    expected = {name: g.numpy() for name, g in zip(reference.weights, grads, strict=True)}
    assert_close_despite_kinks(model, feeds, provider, expected)
