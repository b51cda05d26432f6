"""A model of an energy, trained on its forces, against PyTorch in float64."""

import numpy as np
import onnx
import pytest

from onnx_ops import InputError, Optimizer, Trainer, gradient, graph
from onnx_ops.autodiff import gradients
from onnx_ops.graph import op
from tests.derivatives.models import Network, torch, wide
from tests.derivatives.small import mlp, normal, run


def force_loss(model):
    (slope,) = gradients(model["y"], [model["x"]])
    return ((graph.input("forces", slope.dtype, ["batch", *slope.shape[1:]]) + slope) ** 2).mean()


def torch_force_loss(module, x, forces):
    x = wide(x).requires_grad_()
    (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
    return (wide(forces) + slope).square().mean()


def test_steps_match_and_the_original_file_comes_back(tmp_path):
    net = Network("mlp")
    batch = {"x": net.x, "forces": normal(3, 3, dtype=np.float64)}
    trainer = Trainer(net.model, loss=force_loss, optimizer=Optimizer("sgd", momentum=0), lr=0.5)
    optimiser = torch.optim.SGD(net.module.parameters(), 0.5)
    for _ in range(3):
        optimiser.zero_grad()
        (loss := torch_force_loss(net.module, **batch)).backward()
        optimiser.step()
        assert trainer.step(batch) == pytest.approx(loss.item(), 1e-6)
    trainer.save(tmp_path / "tuned.onnx")
    saved = onnx.load(tmp_path / "tuned.onnx")
    for field in ("node", "input", "output"):
        assert getattr(saved.graph, field) == getattr(net.model.graph, field)
    net.assert_close(run(saved, x=net.x)["y"], net.module(wide(net.x)))


@pytest.mark.parametrize(
    "name", ["mlp", *(pytest.param(n, marks=pytest.mark.slow) for n in ("cnn", "transformer"))]
)
@pytest.mark.filterwarnings("ignore:no gradient reaches", "ignore:.*may mix the samples")
def test_each_samples_gradient_of_such_a_loss(name):
    net = Network(name)
    forces, (key, weight) = (
        normal(*net.x.shape, dtype=net.x.dtype),
        next(net.module.named_parameters()),
    )
    model = gradient(net.model, wrt=key, loss=force_loss, per_sample=True)
    found = run(model, x=net.x, forces=forces)[f"{key}_grad"]
    for i, g in enumerate(found):
        loss = torch_force_loss(net.module, net.x[i : i + 1], forces[i : i + 1])
        net.assert_close(g, torch.autograd.grad(loss, weight)[0])


def test_a_derivative_through_dropout_is_not_evaluated_as_if_there_were_none():
    model = mlp(between=lambda hidden: op.Dropout(hidden, 0.5, graph.constant(True)))
    trainer, batch = Trainer(model, loss=force_loss), {"x": normal(2, 3), "forces": normal(2, 3)}
    assert np.isfinite(trainer.step(batch))
    with pytest.raises(InputError, match="derivative in training mode"):
        trainer.evaluate(batch)
