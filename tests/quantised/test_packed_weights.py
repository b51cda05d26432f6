"""Weight-only forms. Each is linear in its input, so the kernel itself gives the exact gradient."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import onnx_ops
from onnx_ops.validation.reference import Evaluator
from tests.quantised.single_nodes import gradients, model_of, node
from tests.training.models import noise, run

RNG = np.random.default_rng(0)


def random_bytes(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def scales(*shape):
    return RNG.uniform(0.01, 0.05, shape).astype(np.float32)


def assert_is_the_kernels_transpose(nodes, stored, width, opset=21):
    basis = np.vstack([np.eye(width), np.zeros(width)]).astype(np.float32)[None]
    (responses,) = run(model_of(nodes, {"x": basis}, stored, opset=opset), {"x": basis})["y"]
    matrix, feeds = responses[:-1] - responses[-1], {"x": noise(0, 2, 3, width)}
    model, cotangent = model_of(nodes, feeds, stored, opset=opset), noise(1, 2, 3, matrix.shape[1])
    found = gradients(model, feeds, ["x"], cotangent)["x_grad"]
    np.testing.assert_allclose(found, cotangent @ matrix.T, rtol=1e-4, atol=1e-4)
    exact = Evaluator(model).run(feeds)["y"]
    np.testing.assert_allclose(exact, run(model, feeds)["y"], rtol=1e-4, atol=1e-4)
    plain = onnx_ops.dequantize(model)
    assert {x.data_type for x in plain.graph.initializer} <= {1, 7}
    np.testing.assert_allclose(run(plain, feeds)["y"], run(model, feeds)["y"], rtol=1e-4, atol=1e-4)


def n_bits(bits, block, width, zeros, rows=6):
    blocks = -(-width // block)
    stored = {"b": random_bytes(rows, blocks, block * bits // 8), "s": scales(rows * blocks)}
    if zeros == "packed":
        stored["z"] = random_bytes(rows * -(-blocks * bits // 8))
    elif zeros == "float":
        stored["z"] = RNG.uniform(3, 12, rows * blocks).astype(np.float32)
    return stored, {"K": width, "N": rows, "bits": bits, "block_size": block}


@pytest.mark.parametrize(
    ("bits", "block", "width", "zeros"),
    [
        *itertools.product([2, 4, 8], [16, 32], [96, 40], [None, "packed"]),
        *[
            (4, 64, 64, "packed"),
            (4, 128, 300, None),
            (8, 256, 520, "packed"),
            (4, 16, 40, "float"),
        ],
    ],
)
def test_matmul_n_bits(bits, block, width, zeros):
    stored, attrs = n_bits(bits, block, width, zeros)
    inputs = f"x b s {'z' if zeros else '-'} - bias"
    nodes = [node("ms.MatMulNBits", inputs, **attrs)]
    assert_is_the_kernels_transpose(nodes, stored | {"bias": noise(2, 6)}, width)


@pytest.mark.parametrize("zeros", [None, "float"])
def test_matmul_n_bits_with_reordered_groups(zeros):
    stored, attrs = n_bits(4, 16, 48, zeros)
    stored["groups"] = RNG.permutation(np.arange(48, dtype=np.int32) // 16)
    nodes = [node("ms.MatMulNBits", f"x b s {'z' if zeros else '-'} groups", **attrs)]
    assert_is_the_kernels_transpose(nodes, stored, 48)


@pytest.mark.parametrize("kind", [0, 1])
def test_matmul_bnb4(kind):
    stored = {"b": random_bytes((7 * 9 + 1) // 2), "s": scales(4) * 20}
    nodes = [node("ms.MatMulBnb4", "x b s", K=9, N=7, block_size=16, quant_type=kind)]
    assert_is_the_kernels_transpose(nodes, stored, 9)


@pytest.mark.parametrize(
    ("dtype", "shape", "attrs"),
    [
        (np.int8, (), {}),
        (np.uint8, (6,), {"axis": 1}),
        (np.int16, (32,), {"axis": 0}),
        (ml_dtypes.int4, (2, 6), {"axis": 0, "block_size": 16}),
        (ml_dtypes.uint4, (32, 2), {"axis": 1, "block_size": 4}),
        (ml_dtypes.float8_e4m3fn, (), {}),
    ],
)
def test_dequantize_linear(dtype, shape, attrs):
    zeros = np.zeros(shape) if dtype == ml_dtypes.float8_e4m3fn else RNG.integers(0, 4, shape)
    stored = {"q": RNG.integers(0, 8, (32, 6)).astype(dtype), "s": scales(*shape)}
    stored["z"] = zeros.astype(dtype)
    nodes = [node("DequantizeLinear", "q s z", "w", **attrs), node("MatMul", "x w")]
    feeds = {"x": noise(0, 5, 32)}
    matrix = run(model_of(nodes[:1], feeds, stored, ["w"]), feeds)["w"]
    model, cotangent = model_of(nodes, feeds, stored), noise(1, 5, 6)
    found = run(onnx_ops.gradient(model, wrt="x"), feeds | {"y_grad": cotangent})["x_grad"]
    np.testing.assert_allclose(found, cotangent @ matrix.T, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("op_type", ["ms.MatMulNBits", "ms.MatMulBnb4", "ms.GatherBlockQuantized"])
def test_scales_have_gradients(op_type):
    feeds, (stored, attrs) = {"x": noise(0, 3, 48)}, n_bits(4, 16, 48, None)
    inputs = "x b s"
    if op_type == "ms.MatMulBnb4":
        stored["b"], attrs = (
            stored["b"].ravel(),
            {"K": 48, "N": 6, "block_size": 16, "quant_type": 1},
        )
    elif op_type == "ms.GatherBlockQuantized":
        stored = {"b": stored["b"].reshape(6, -1), "s": stored["s"].reshape(6, 3)}
        feeds, inputs, attrs = {"x": np.array([[4, 0, 4]])}, "b x s", {"block_size": 16}
    model = model_of([node(op_type, inputs, **attrs)], feeds, stored)
    cotangent = noise(1, *run(model, feeds)["y"].shape)
    found = gradients(model, feeds, ["s"], cotangent)["s_grad"]
    for index, unit in enumerate(np.eye(18, dtype=np.float32)):
        moved = model_of(model.graph.node, feeds, stored | {"s": unit.reshape(found.shape)})
        assert found.flat[index] == pytest.approx(
            np.vdot(run(moved, feeds)["y"], cotangent), 1e-3, 1e-4
        )


def test_a_form_that_we_lack_is_refused_by_name():
    stored, attrs = n_bits(4, 16, 32, None)
    nodes = [node("ms.MatMulNBits", "x b s", weight_prepacked=1, **attrs)]
    with pytest.raises(onnx_ops.GradientError, match=r"MatMulNBits.*'weight_prepacked'"):
        onnx_ops.gradient(model_of(nodes, {"x": noise(0, 1, 32)}, stored), wrt="x")
