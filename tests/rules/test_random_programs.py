"""Seeded random PyTorch programs, exported and then run on another shape, against autograd.

Most layers are spelt out as the groups that the rewrites look for, and are often slightly off:
another number, another operand, or an inner value that is used again.
"""

import io
import math
import random

import numpy as np
import onnx
import pytest

import onnx_ops
from tests.rules.differences import runner

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")

PROGRAMS, CHANNELS, WIDTH = 24, 3, 4


class Program(torch.nn.Module):
    """Every call makes the same choices. Each layer maps `[n, CHANNELS, h, WIDTH]` to the like."""

    def __init__(self, seed):
        super().__init__()
        self.seed, self.weights = seed, torch.nn.ParameterList()

    def forward(self, x):
        self.dice, self.used = random.Random(self.seed), 0
        # Every layer comes first in some program.
        for layer in [LAYERS[self.seed % len(LAYERS)], *self.dice.choices(LAYERS, k=3)]:
            x = layer(self, x)
        return x

    def pick(self, *choices):
        return self.dice.choice(choices)

    def weight(self, *shape):
        if self.used == len(self.weights):
            self.weights.append(torch.randn(shape) * 0.5)
        self.used += 1
        return self.weights[self.used - 1]

    def about(self, number):
        return self.pick(*[number] * 5, number * 1.1)

    def mostly(self, x):
        return x if self.dice.random() < 0.85 else x.sin()

    def leaking(self, result, inner):
        return result if self.dice.random() < 0.8 else result + inner.mean()


def scaled_conv(p, x):
    groups = p.pick(1, CHANNELS)
    y = F.conv2d(x, p.weight(CHANNELS, CHANNELS // groups, 3, 3), padding=1, groups=groups)
    gain = p.weight(*p.pick((CHANNELS, 1, 1), (CHANNELS, 1, 1), (WIDTH,), (1,)))
    return p.leaking(y * gain + p.weight(1, CHANNELS, 1, 1), y)


def hard_swish(p, x):
    x = x * 3
    ramp = (p.mostly(x) + p.about(3)).clamp(0, p.about(6))
    return p.leaking(x * ramp / p.about(6), ramp) / 3


def gelu(p, x):
    gate = torch.erf(p.mostly(x) / p.about(math.sqrt(2))) + p.about(1)
    return p.leaking(x * gate * p.about(0.5), gate)


def swish(p, x):
    gate = p.mostly(x).sigmoid()
    return p.leaking(x * gate, gate)


def layer_norm(p, x):
    axis = p.pick(-1, -1, 3, 1)
    centred = x - p.mostly(x).mean(axis, keepdim=True)
    deviation = (centred.pow(2).mean(p.pick(axis, axis, -1), keepdim=True) + 0.05).sqrt()
    return p.leaking(centred / deviation * p.weight(WIDTH) + p.weight(WIDTH), deviation)


def attention(p, x):
    scores = x @ (x @ p.weight(WIDTH, WIDTH)).transpose(2, 3) / p.about(2)
    if p.pick(True, False):
        scores = scores + torch.full_like(scores, -math.inf).triu(1)
    shares = scores.softmax(p.pick(-1, -1, 2))
    return p.leaking(shares @ p.pick(x, x.mean(0, keepdim=True)), shares.square())


def pool(p, x):
    pooled = F.max_pool2d(x.relu(), 2, 2, p.pick(0, 1), ceil_mode=True)
    return x + pooled.mean((2, 3), keepdim=True)


def resized(p, x):
    y = F.interpolate(x, scale_factor=(p.pick(1.3, 2.0), 1.0), mode=p.pick("nearest", "bilinear"))
    return y[:, :, 1:]


def shared_query(p, x):
    y = torch.einsum("bcvw,bchw->bchv", p.weight(1, CHANNELS, WIDTH, WIDTH), x)
    return x + y.mean(0)


def through_sizes(p, x):
    rows = x.flip(2).reshape(x.shape[0], -1, WIDTH)
    return (rows / x.shape[2]).reshape(x.shape) + x[:1]


LAYERS = [
    scaled_conv,
    hard_swish,
    gelu,
    swish,
    layer_norm,
    attention,
    pool,
    resized,
    shared_query,
    through_sizes,
]


def exported(program, x, axes):
    file = io.BytesIO()
    torch.onnx.export(
        program,
        (x,),
        file,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": axes},
        opset_version=(14, 17, 18)[program.seed % 3],
        dynamo=False,
        do_constant_folding=False,
    )
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_program(seed):
    torch.manual_seed(seed)
    program, example = Program(seed), torch.randn(2, CHANNELS, 5, WIDTH)
    program(example)  # makes the weights
    is_static = seed % 4 == 0
    model = exported(program, example, {} if is_static else {0: "batch", 2: "height"})
    x = example if is_static else torch.randn(1 + seed % 3, CHANNELS, 3 + seed % 5, WIDTH)
    wrt = {"x": x.double().requires_grad_(), **dict(program.double().named_parameters())}
    y = program(wrt["x"])
    cotangent = torch.randn(y.shape)
    expected = torch.autograd.grad(y, list(wrt.values()), cotangent.double())

    run = runner(onnx_ops.gradient(model, "y", list(wrt)))
    found = run({"x": x.numpy(), "y_grad": cotangent.numpy()})
    np.testing.assert_allclose(found["y"], y.detach(), rtol=1e-4, atol=1e-4)
    for name, wanted in zip(wrt, expected, strict=True):
        tolerance = 1e-4 * max(wanted.abs().max().item(), 0.1)
        np.testing.assert_allclose(found[f"{name}_grad"], wanted, atol=tolerance, err_msg=name)
