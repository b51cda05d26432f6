"""Small PyTorch networks, their files, and `torch.func` on them in float64."""

import copy
import io
import warnings

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")
nn = torch.nn


class Recurrent(nn.Module):
    """Its output is time-first, as a CRNN's."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 4, bidirectional=True), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.lstm(x.transpose(0, 1))[0])


class Transformer(nn.Module):
    """It has a class token, positions, heads merged into the batch, and a weight used twice."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.norm = nn.Linear(3, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.token, self.places = nn.Parameter(torch.randn(1, 1, 8)), nn.Embedding(9, 8)
        nn.init.normal_(self.norm.weight, 1, 0.2), nn.init.normal_(self.norm.bias, 0, 0.2)

    def forward(self, x):
        batch, steps = x.shape[0], x.shape[1] + 1
        h = torch.cat([self.token.expand(batch, -1, -1), self.embed(x)], 1)
        h = self.norm(h + self.places(torch.arange(steps).expand(batch, steps)))
        heads = self.mix(h).reshape(batch, steps, 2, 4).transpose(1, 2).reshape(-1, steps, 4)
        mixed = torch.softmax(heads @ heads.transpose(1, 2), -1) @ heads
        mixed = mixed.reshape(batch, 2, steps, 4).transpose(1, 2).reshape(batch, steps, 8)
        return torch.tanh(self.mix(mixed + h))[:, 0]


def _mlp():
    return nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 6), nn.SiLU(), nn.Linear(6, 4))


def _cnn():
    layers = [nn.Conv2d(2, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.GELU(), nn.Conv2d(8, 4, 2)]
    nn.init.normal_(layers[1].weight, 1, 0.2), nn.init.normal_(layers[1].bias, 0, 0.2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 5))


# Each has a sample's shape, and the widest type that onnxruntime runs it in.
NETWORKS = {
    "mlp": (_mlp, (3,), np.float64),
    "transformer": (Transformer, (4, 3), np.float64),
    "cnn": (_cnn, (2, 6, 6), np.float32),
    "recurrent": (Recurrent, (4, 3), np.float32),
}


class Network:
    """`model` is the file, `x` a batch for it, and `module` the same network in float64."""

    def __init__(self, name, batch=3, dynamic=True):
        make, shape, dtype = NETWORKS[name]
        torch.manual_seed(0)
        module, self.rng = make().eval(), np.random.default_rng(0)
        self.x = self.rng.standard_normal((batch, *shape)).astype(dtype)
        self.module = copy.deepcopy(module).double()
        self.weights = {k: w.detach() for k, w in self.module.named_parameters()}
        self.tolerance = 1e-7 if dtype == np.float64 else 2e-5  # an epsilon is stored in float32
        self.model = export(self.module if dtype == np.float64 else module, self.x, dynamic)

    def __call__(self, weights, x):
        return torch.func.functional_call(self.module, weights, (x,))

    def assert_close(self, found, expected):
        expected = np.asarray(expected.detach() if torch.is_tensor(expected) else expected)
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, 0, self.tolerance * np.abs(expected).max())


def export(module, x, dynamic=True, outputs=None):
    file, axes = io.BytesIO(), {"x": {0: "batch"}, **(outputs or {})} if dynamic else None
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        example = (torch.from_numpy(x),)
        torch.onnx.export(module, example, file, dynamo=False, do_constant_folding=False, **names)
    return onnx.load_from_string(file.getvalue())


def wide(array):
    return torch.from_numpy(array).double()
