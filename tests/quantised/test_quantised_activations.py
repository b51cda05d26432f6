"""Straight-through gradients, against PyTorch's fake quantisation."""

import numpy as np
import pytest

import onnx_ops
from tests.quantised.single_nodes import model_of, node
from tests.training.models import noise, run
from tests.validation.models import assert_clean

torch = pytest.importorskip("torch")
F = torch.nn.functional

RNG = np.random.default_rng(0)
# The input clips at -1.6 and 0.95, and the output like a Relu.
IN, OUT = (np.float32(0.01), np.uint8(160)), (np.float32(0.004), np.uint8(0))


def fake(x, coding):
    return torch.fake_quantize_per_tensor_affine(x, float(coding[0]), int(coding[1]), 0, 255)


def weight(*shape, axis=0):
    """Levels small enough for every CPU's integer products, their scales, and the real values."""
    levels, scales = RNG.integers(-60, 60, shape, np.int8), RNG.uniform(4e-3, 8e-3, shape[axis])
    stored = {"w": levels, "ws": scales.astype(np.float32), "wz": np.zeros(shape[axis], np.int8)}
    real = np.moveaxis(np.moveaxis(levels, axis, -1) * stored["ws"], -1, axis)
    return stored, torch.tensor(real)


def assert_follows(peer, nodes, stored, x):
    feeds = {"x": x}
    model = model_of(nodes, feeds, stored)
    y, given = run(model, feeds)["y"], torch.tensor(x, requires_grad=True)
    cotangent, expected = noise(1, *y.shape), peer(given)
    expected.backward(torch.tensor(cotangent))
    found = run(onnx_ops.gradient(model, wrt="x"), feeds | {"y_grad": cotangent})
    np.testing.assert_allclose(expected.detach(), y, atol=1.01 * OUT[0])
    np.testing.assert_allclose(found["y"], y, atol=1e-6)
    np.testing.assert_allclose(found["x_grad"], given.grad, rtol=1e-3, atol=1e-5)
    assert found["x_grad"].any()
    assert_clean(onnx_ops.validate(onnx_ops.gradient(model, wrt="x"), feeds), "structure")
    plain = onnx_ops.dequantize(model)
    assert not [n for n in plain.graph.node if "Q" in n.op_type or "Integer" in n.op_type]
    np.testing.assert_allclose(run(plain, feeds)["y"], y, atol=0.05)


CONV, CONV_REAL = weight(4, 2, 3, 3)
MATRIX, MATRIX_REAL = weight(6, 5, axis=1)
BIAS = RNG.integers(-999, 999, 5, np.int32)
STATIC = {
    "QLinearConv": (
        [node("QLinearConv", "a s z w ws wz os oz bias", "b", pads=[1] * 4)],
        CONV | {"bias": BIAS[:4]},
        lambda x: F.conv2d(x, CONV_REAL, torch.tensor(BIAS[:4] * CONV["ws"] * IN[0]).float(), 1, 1),
    ),
    "QLinearConv with channels last": (
        [
            node("Transpose", "a", "t", perm=[0, 2, 3, 1]),
            node("ms.QLinearConv", "t s z w ws wz os oz", "b", channels_last=1),
        ],
        CONV,
        lambda x: F.conv2d(x, CONV_REAL).permute(0, 2, 3, 1),
    ),
    "QLinearWhere": (
        [
            node("Transpose", "a", "t", perm=[0, 1, 3, 2]),
            node("ms.QLinearWhere", "keep a s z t s z os oz", "b"),
        ],
        {"keep": np.arange(6) < 2},
        lambda x: torch.where(torch.arange(6) < 2, x, x.mT),
    ),
    "onnxruntime's own QDQ": (
        [
            node("ms.DequantizeLinear", "a s z", "r"),
            node("Neg", "r", "n"),
            node("ms.QuantizeLinear", "n os oz", "b"),
        ],
        {},
        torch.neg,
    ),
    "QLinearMatMul": (
        [node("QLinearMatMul", "a s z w ws wz os oz", "b")],
        MATRIX,
        lambda x: x @ MATRIX_REAL,
    ),
    "QGemm": (
        [
            node("Flatten", "a", "f", axis=3),
            node("ms.QGemm", "f s z w ws wz bias os oz", "b", alpha=0.5),
        ],
        MATRIX | {"bias": BIAS},
        lambda x: (
            (x.flatten(0, 2) @ MATRIX_REAL + torch.tensor(BIAS * MATRIX["ws"] * IN[0]).float()) / 2
        ),
    ),
    "QLinearAdd": ([node("ms.QLinearAdd", "a s z a s z os oz", "b")], {}, lambda x: x + x),
    "QLinearMul": ([node("ms.QLinearMul", "a s z a s z os oz", "b")], {}, lambda x: x * x),
    "QLinearSigmoid": ([node("ms.QLinearSigmoid", "a s z os oz", "b")], {}, torch.sigmoid),
    "QLinearLeakyRelu": (
        [node("ms.QLinearLeakyRelu", "a s z os oz", "b", alpha=0.1)],
        {},
        lambda x: F.leaky_relu(x, 0.1),
    ),
    "QLinearSoftmax": (
        [node("ms.QLinearSoftmax", "a s z os oz", "b", axis=-1, opset=13)],
        {},
        lambda x: x.softmax(-1),
    ),
    "QLinearConcat": (
        [node("ms.QLinearConcat", "os oz a s z a s z", "b", axis=1)],
        {},
        lambda x: torch.cat([x, x], 1),
    ),
    "QLinearAveragePool": (
        [node("ms.QLinearAveragePool", "a s z os oz", "b", kernel_shape=[3, 3])],
        {},
        lambda x: F.avg_pool2d(x, 3, 1),
    ),
    "QLinearGlobalAveragePool": (
        [node("ms.QLinearGlobalAveragePool", "a s z os oz", "b", channels_last=1)],
        {},
        lambda x: x.mean((1, 2), keepdim=True),
    ),
    "QDQ around levels that are pooled and moved": (
        [
            node("MaxPool", "a", "p", kernel_shape=[2, 2], strides=[2, 2]),
            node("Transpose", "p", "t", perm=[0, 1, 3, 2]),
            node("DequantizeLinear", "t s z", "r"),
            node("QuantizeLinear", "r os oz", "b"),
        ],
        {},
        lambda x: F.max_pool2d(x, 2).mT,
    ),
}


@pytest.mark.parametrize("name", STATIC)
def test_static_forms(name):
    nodes, stored, layer = STATIC[name]
    nodes = [node("QuantizeLinear", "x s z", "a"), *nodes, node("DequantizeLinear", "b os oz")]
    stored = stored | dict(zip(["s", "z", "os", "oz"], [*IN, *OUT], strict=True))
    x = noise(3, 3, 2, 6, 6) + 0.3
    assert_follows(lambda x: fake(layer(fake(x, IN)), OUT), nodes, stored, x)


def dynamically(x):
    low, high = min(x.min().item(), 0), max(x.max().item(), 0)
    scale = (high - low) / 255
    return x + (fake(x, (scale, round(-low / scale))) - x).detach()


QUANTISE = node("DynamicQuantizeLinear", "x", "a s z")
RESCALE = [node("Cast", "i", "f", to=1), node("Mul", "s ws", "both"), node("Mul", "f both")]
ONE_SCALE = {"w": CONV["w"], "ws": np.float32(5e-3), "wz": np.int8(3)}
DYNAMIC = {
    "MatMulInteger": ([QUANTISE, node("MatMulInteger", "a w z wz", "i"), *RESCALE], MATRIX),
    "MatMulIntegerToFloat": ([QUANTISE, node("ms.MatMulIntegerToFloat", "a w s ws z wz")], MATRIX),
    "DynamicQuantizeMatMul": ([node("ms.DynamicQuantizeMatMul", "x w ws wz")], MATRIX),
    "ConvInteger": ([QUANTISE, node("ConvInteger", "a w z wz", "i"), *RESCALE], ONE_SCALE),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_forms(name):
    def peer(x):
        if name == "ConvInteger":
            return F.conv2d(dynamically(x), (torch.tensor(CONV["w"]) - 3) * 5e-3)
        return dynamically(x) @ MATRIX_REAL

    assert_follows(peer, *DYNAMIC[name], noise(3, 3, 2, 6, 6))


def test_quantised_attention():
    stored, real = weight(8, 24, axis=1)
    stored["bias"] = noise(2, 24)

    def peer(x):
        parts = (dynamically(x) @ real + torch.tensor(stored["bias"])).reshape(3, 5, 3, 2, 4)
        return (
            F.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        )

    nodes = [QUANTISE, node("ms.QAttention", "a w bias s ws - z wz", num_heads=2)]
    assert_follows(peer, nodes, stored, noise(3, 3, 5, 8))


def test_a_quantised_lstm():
    (w, w_real), (r, r_real) = weight(6, 16, axis=1), weight(4, 16, axis=1)
    stored = {name: x[None] for name, x in w.items()}
    stored |= {f"r{name}": x[None] for name, x in r.items()}

    def peer(x):
        h, c, outputs = torch.zeros(3, 4), torch.zeros(3, 4), []
        for frame in x:
            i, o, f, g = (frame @ w_real + h @ r_real).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            outputs.append(h := o.sigmoid() * c.tanh())
        return torch.stack(outputs)[:, None]

    nodes = [node("ms.DynamicQuantizeLSTM", "x w rw - - - - - ws wz rws rwz", hidden_size=4)]
    assert_follows(peer, nodes, stored, noise(3, 5, 3, 6))


def test_a_scale_has_the_gradient_of_a_learnt_step_size():
    nodes = [node("QuantizeLinear", "x s z", "a"), node("DequantizeLinear", "a s z")]
    feeds, stored = (
        {"x": noise(0, 4, 3)},
        {"s": np.float32([0.01, 0.1, 0.02]), "z": np.int8([5, 0, -9])},
    )
    model, cotangent = model_of(nodes, feeds, stored), noise(1, 4, 3)
    found = run(onnx_ops.gradient(model, wrt="s"), feeds | {"y_grad": cotangent})["s_grad"]
    scale = torch.tensor(stored["s"], requires_grad=True)
    torch._fake_quantize_learnable_per_channel_affine(
        torch.tensor(feeds["x"]), scale, torch.tensor(stored["z"]).float(), 1, -128, 127
    ).backward(torch.tensor(cotangent))
    np.testing.assert_allclose(found, scale.grad, rtol=1e-3)


def test_levels_as_indices_are_refused():
    nodes = [
        node("QuantizeLinear", "x s", "a"),
        node("Cast", "a", "i", to=7),
        node("Gather", "table i"),
    ]
    model = model_of(nodes, {"x": noise(0, 3)}, {"s": np.float32(1), "table": noise(1, 256)})
    with pytest.raises(onnx_ops.GradientError, match="'indices' holds quantised values"):
        onnx_ops.gradient(model, wrt="x")
