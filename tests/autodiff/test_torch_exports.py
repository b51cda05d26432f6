"""Small modules as PyTorch's TorchScript exporter writes them, against autograd."""

import io

import numpy as np
import onnx
import pytest

import onnx_ops

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")


class Module(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **self.layers)


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(6, 6)

    def forward(self, x):
        h, steps = torch.zeros_like(x[:, 0]), []
        for t in range(x.size(1)):
            h = torch.tanh(self.cell(h) + x[:, t])
            if h.sum() > 0:
                h = h * 2
            steps.append(h)
        return torch.stack(steps, 1)


def causal(x, layer):
    return layer(x, torch.triu(torch.full((x.size(1), x.size(1)), -torch.inf), 1))


def squeezed(x, conv):
    """Whether the new axis has size 1 is asked at run time, so the rank is left open."""
    return conv(x.reshape(x.size(0), -1, 5, 6).squeeze(1))


def recurrent(x, lstm, gru):
    y, (h, c) = lstm(x)
    return torch.cat([gru(y)[1][0], h[-1], c[0]], 1)


def image(x, conv, norm):
    y = norm(F.pixel_shuffle(F.hardswish(conv(x[:, None])), 2))
    y = F.interpolate(F.max_pool2d(y, 3, 2, 1, ceil_mode=True), scale_factor=1.5, mode="bicubic")
    return F.normalize(y).flip(2).cumsum(3)


MODULES = {
    "attention": lambda: Module(
        causal, layer=nn.TransformerEncoderLayer(6, 2, 8, 0.0, "gelu", batch_first=True)
    ),
    "squeeze": lambda: Module(squeezed, conv=nn.Conv1d(5, 2, 3)),
    "loop": lambda: torch.jit.script(Looping()),
    "recurrent": lambda: Module(
        recurrent,
        lstm=nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True),
        gru=nn.GRU(8, 3, batch_first=True),
    ),
    "image": lambda: Module(
        image, conv=nn.Conv2d(1, 12, 3, padding=1, padding_mode="reflect"), norm=nn.GroupNorm(3, 3)
    ),
}


@pytest.mark.parametrize("opset", [14, 17])
@pytest.mark.parametrize("name", MODULES)
def test_every_weight_at_another_batch_size(name, opset):
    torch.manual_seed(0)
    module, file = MODULES[name]().eval(), io.BytesIO()
    for weight in module.parameters():
        weight.data += 0.1 * torch.randn_like(weight)  # or the exporter merges equal ones
    torch.onnx.export(
        module,
        (torch.randn(2, 5, 6),),
        file,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": {0: "batch"}},
        opset_version=opset,
        dynamo=False,
        do_constant_folding=False,
    )
    model, weights = onnx.load_from_string(file.getvalue()), dict(module.named_parameters())
    assert set(onnx_ops.parameters(model)) == set(weights)

    x = torch.randn(3, 5, 6)
    y = module(x)
    cotangent = torch.randn_like(y)
    expected = torch.autograd.grad(y, list(weights.values()), cotangent)
    found = onnx_ops.session(onnx_ops.gradient(model)).run(
        [f"{weight}_grad" for weight in weights], {"x": x.numpy(), "y_grad": cotangent.numpy()}
    )
    for g, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(g, wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())
