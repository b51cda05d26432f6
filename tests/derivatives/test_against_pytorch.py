"""JVPs, Jacobians, Hessians and per-sample gradients, against PyTorch in float64."""

import numpy as np
import pytest

import onnx_ops
from onnx_ops import Loss
from tests.derivatives.models import NETWORKS, Network, export, torch, wide
from tests.derivatives.small import record_of, run

functional = torch.nn.functional
# None of these networks mixes its samples, so none may take the slow way.
pytestmark = pytest.mark.filterwarnings("error:.*may mix the samples")
NAMES = [name if name == "mlp" else pytest.param(name, marks=pytest.mark.slow) for name in NETWORKS]


def torch_jacobian(function, x):
    return torch.autograd.functional.jacobian(function, x, create_graph=True)


def diagonal(jacobian, of_axis, wrt_axis):
    return jacobian.diagonal(0, of_axis, wrt_axis).movedim(-1, 0)


@pytest.mark.parametrize("name", NAMES)
def test_jvp_for_the_input_and_all_weights(name):
    net = Network(name)
    primals = {"x": wide(net.x), **net.weights}
    moves = {k: net.rng.standard_normal(x.shape).astype(net.x.dtype) for k, x in primals.items()}
    _, expected = torch.autograd.functional.jvp(
        lambda x, *weights: net(dict(zip(net.weights, weights, strict=True)), x),
        tuple(primals.values()),
        tuple(map(wide, moves.values())),
    )
    tangents = {f"{k}_tangent": v for k, v in moves.items()}
    results = run(onnx_ops.jvp(net.model, "y", [*primals]), x=net.x, **tangents)
    net.assert_close(results["y_tangent"], expected)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("name", NAMES)
def test_jacobians_whole_and_in_blocks(name, mode):
    net, of_axis = Network(name), int(name == "recurrent")
    key, weight = list(net.weights.items())[1]
    for_x = torch_jacobian(net.module, wide(net.x))
    for_weight = torch_jacobian(lambda w: net(net.weights | {key: w}, wide(net.x)), weight)
    alone = run(onnx_ops.jacobian(net.model, mode=mode), x=net.x)
    net.assert_close(alone["x_jacobian"], for_x)
    whole = run(onnx_ops.jacobian(net.model, "y", ["x", key], mode=mode), x=net.x)
    net.assert_close(whole["x_jacobian"], for_x)
    net.assert_close(whole[f"{key}_jacobian"], for_weight)
    model = onnx_ops.jacobian(net.model, "y", ["x", key], mode=mode, per_sample=True)
    assert record_of(model).mode == mode
    blocks = run(model, x=net.x)
    net.assert_close(blocks["x_jacobian"], diagonal(for_x, of_axis, blocks["y"].ndim))
    net.assert_close(blocks[f"{key}_jacobian"], for_weight.movedim(of_axis, 0))


@pytest.mark.parametrize("name", NAMES)
def test_a_gradient_files_jacobian_is_a_hessian_and_its_jvp_a_product_with_that(name):
    net = Network(name, batch=2)
    g = net.rng.standard_normal(net.module(wide(net.x)).shape).astype(net.x.dtype)
    expected = torch.autograd.functional.hessian(
        lambda x: (net.module(x) * wide(g)).sum(), wide(net.x)
    )
    first, feeds = onnx_ops.gradient(net.model, wrt="x"), {"x": net.x, "y_grad": g}
    net.assert_close(run(onnx_ops.jacobian(first, "x_grad"), **feeds)["x_jacobian"], expected)
    v = net.rng.standard_normal(net.x.shape).astype(net.x.dtype)
    product = run(onnx_ops.jvp(first, "x_grad"), **feeds, x_tangent=v)["x_grad_tangent"]
    net.assert_close(product, torch.tensordot(expected, wide(v), v.ndim))


@pytest.mark.parametrize("dynamic", [True, False])
def test_hessians_of_every_output_for_each_sample(dynamic):
    net = Network("mlp", dynamic=dynamic)
    first = onnx_ops.jacobian(net.model, per_sample=True)
    second = onnx_ops.jacobian(first, "x_jacobian", per_sample=True)
    expected = torch.func.vmap(torch.func.hessian(net.module))(wide(net.x))
    net.assert_close(run(second, x=net.x)["x_jacobian_2"], expected)


def assert_each_samples_gradient(net, results, loss_of):
    """`loss_of(y, index)` is the loss of one sample, which runs as a batch of its own."""
    for index in range(len(net.x)):
        leaves = {"x": wide(net.x[index : index + 1]), **net.weights}
        leaves = {name: x.clone().requires_grad_() for name, x in leaves.items()}
        loss = loss_of(net({k: leaves[k] for k in net.weights}, leaves["x"]), index)
        if "loss_per_sample" in results:
            net.assert_close(results["loss_per_sample"][index], loss)
        for name, g in zip(leaves, torch.autograd.grad(loss, [*leaves.values()]), strict=True):
            net.assert_close(results[f"{name}_grad"][index], g[0] if name == "x" else g)


@pytest.mark.parametrize(("batch", "dynamic"), [(3, True), (4, False), (1, False)])
@pytest.mark.parametrize("name", NAMES)
def test_each_samples_gradient_for_a_cotangent(name, batch, dynamic):
    net, axis = Network(name, batch, dynamic), int(name == "recurrent")
    g = net.rng.standard_normal(net.module(wide(net.x)).shape).astype(net.x.dtype)
    model = onnx_ops.gradient(net.model, wrt=["x", *net.weights], per_sample=True)
    results = run(model, x=net.x, y_grad=g)
    assert_each_samples_gradient(net, results, lambda y, i: (y * wide(g).narrow(axis, i, 1)).sum())


def _dice(y, targets):
    p = y.sigmoid()
    return 1 - (2 * (p * targets).sum() + 1) / ((p + targets).sum() + 1)


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize(
    ("loss", "function"),
    [
        ("mse", functional.mse_loss),
        ("huber", functional.huber_loss),
        ("bce", functional.binary_cross_entropy_with_logits),
        ("dice", _dice),
    ],
)
def test_each_samples_own_loss(loss, function, dynamic):
    net = Network("mlp", dynamic=dynamic)
    targets = net.rng.uniform(0, 1, (3, 4))
    model = onnx_ops.gradient(net.model, wrt=["x", *net.weights], loss=loss, per_sample=True)
    results = run(model, x=net.x, targets=targets)
    assert_each_samples_gradient(net, results, lambda y, i: function(y, wide(targets[i : i + 1])))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [True, False])
def test_a_samples_mean_is_over_its_own_labels(dynamic):
    net, weights = Network("recurrent", 4, dynamic), [1.0, 2.0, 0.5, 3.0, 1.5]
    labels = net.rng.integers(0, 5, (4, 4))
    labels[1:, 0], labels[3, 2] = -100, -100
    loss = Loss("cross-entropy", class_weights=weights)
    model = onnx_ops.gradient(net.model, wrt=["x", *net.weights], loss=loss, per_sample=True)
    assert_each_samples_gradient(
        net,
        run(model, x=net.x, labels=labels),
        lambda y, i: functional.cross_entropy(
            y[:, 0], torch.from_numpy(labels[:, i]), wide(np.array(weights))
        ),
    )


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [True, False])
def test_each_samples_ctc_loss(dynamic):
    net = Network("recurrent", dynamic=dynamic)
    labels, lengths = np.array([[1, 2], [3, 0], [4, 4]]), np.array([2, 1, 2])
    model = onnx_ops.gradient(net.model, wrt=["x", *net.weights], loss="ctc", per_sample=True)
    assert_each_samples_gradient(
        net,
        run(model, x=net.x, labels=labels, label_lengths=lengths),
        lambda y, i: functional.ctc_loss(
            y.log_softmax(2), torch.tensor(labels[i : i + 1]), [4], [lengths[i]], reduction="sum"
        ),
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_batch_that_is_sorted_for_packing_and_back():
    class Packed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = torch.nn.GRU(3, 4, batch_first=True)

        def forward(self, x):
            rnn, lengths = torch.nn.utils.rnn, (x[..., 0] != 0).sum(1)
            packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            return rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True)[0].sum(1)

    net = Network("recurrent")
    net.x[0, 2:], net.x[2, 3:] = 0, 0
    module = Packed().eval()
    net.model, net.module = export(module, net.x, outputs={"y": {0: "batch"}}), module.double()
    net.weights = {name: w.detach() for name, w in module.named_parameters()}
    targets = net.rng.standard_normal((3, 4)).astype(np.float32)
    with pytest.warns(UserWarning, match="may mix the samples"):
        model = onnx_ops.gradient(net.model, wrt=["x", *net.weights], loss="mse", per_sample=True)
    results = run(model, x=net.x, targets=targets)
    assert_each_samples_gradient(net, results, lambda y, i: (y - wide(targets[i])).square().mean())
