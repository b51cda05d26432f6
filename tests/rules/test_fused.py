"""Files that onnxruntime's optimiser wrote have the gradients of the files that it read."""

import math

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnx_ops
from onnx_ops import graph
from onnx_ops.graph import op
from onnx_ops.validation.reference.evaluator import Evaluator
from tests.rules import rows_fused
from tests.rules.checks import assert_right, gradients_of
from tests.rules.differences import cotangent_for, runner
from tests.rules.rows import fixed, row, values


def weight(name, *shape):
    return graph.weight(name, values(*shape, low=-0.7, high=0.8, seed=name))


def erf_gelu(x):
    return x * (op.Erf(x / math.sqrt(2)) + 1) * 0.5


def tanh_gelu(x):
    return (x * 0.5) * (op.Tanh((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def rms_norm(x):
    return x / op.Sqrt((x**2).mean([2], keepdims=True) + 1e-6) * weight("gain", 4)


def skip_norm(x):
    return op.LayerNormalization(x + op.Tanh(x), weight("gain", 4), weight("shift", 4))


NETWORKS = {
    "Gelu": lambda x: erf_gelu(x @ weight("w", 4, 5)),
    "BiasGelu": lambda x: erf_gelu(x + weight("b", 4)),
    "FastGelu": tanh_gelu,
    "QuickGelu": lambda x: x * op.Sigmoid(x * 1.702),
    "FusedMatMul": lambda x: (x @ op.Sin(x).transpose(0, 2, 1)) * 0.25,
    "FusedGemm": lambda x: op.Relu(op.Gemm(op.Flatten(x), weight("w", 12, 2), weight("b", 2))),
    "FusedConv": lambda x: op.HardSigmoid(op.Conv(x, weight("w", 2, 3, 2)), alpha=0.4),
    "SkipLayerNormalization": skip_norm,
    "SimplifiedLayerNormalization": rms_norm,
}


@pytest.mark.parametrize("op_type", NETWORKS)
def test_an_optimised_file(op_type, tmp_path):
    x = graph.input("x", np.float32, [2, 3, 4])
    original = graph.build([x], {"y": op.Sin(NETWORKS[op_type](op.Cos(x) * x))})
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "optimised.onnx")
    ort.InferenceSession(original.SerializeToString(), options)
    assert op_type in {node.op_type for node in onnx.load(path).graph.node}

    wrt = ["x", *(w.name for w in original.graph.initializer if not w.name.startswith("literal"))]
    feeds = {"x": values(2, 3, 4)}
    feeds["y_grad"] = cotangent_for(runner(original)(feeds)["y"])
    lowered = onnx_ops.gradient(path, wrt=wrt)
    assert {node.domain for node in lowered.graph.node} <= {"", "onnx_ops.fused"}
    found, expected = runner(lowered)(feeds), runner(onnx_ops.gradient(original, wrt=wrt))(feeds)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("entry", rows_fused.ROWS, ids=lambda entry: entry.name)
def test_validate_has_a_reference_for_a_node_that_stays_fused(entry):
    model, feeds = entry.model(), entry.feeds()
    expected = runner(model)(feeds)["y0"]
    np.testing.assert_allclose(Evaluator(model).run(feeds)["y0"], expected, rtol=1e-4, atol=1e-5)


LOWEST = float(np.finfo(np.float32).min)


def random_attention(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    is_cross, (batch, queries, keys) = pick(True, False), rng.integers(1, 5, 3).tolist()
    keys = keys if is_cross else queries
    bounds = pick([batch], [3 * batch + 2], [batch if is_cross else 2 * batch])
    flags = pick([batch, keys], [batch, queries, keys], [batch, keys if is_cross else 1])
    mask = pick(None, rng.integers(0, keys + 1, bounds), *[rng.integers(0, 2, flags)] * 2)
    mask = None if mask is None else mask.astype(np.int32)
    bias = pick(None, normal(pick(1, batch), pick(1, 2), queries, keys))
    attrs = {
        "domain": "com.microsoft",
        "num_heads": 2,
        "unidirectional": pick(0, 1),
        "mask_filter_value": pick(-np.inf, LOWEST, -10000.0, -2.0),
    }
    if is_cross:
        parts = normal(batch, queries, 4), normal(batch, keys, 4), normal(batch, keys, 6)
        return row("MultiHeadAttention", *parts, pick(None, normal(14)), mask, bias, **attrs)
    x, weights = normal(batch, queries, 3), normal(3, 12) / 2
    return row("Attention", x, weights, normal(12), mask, None, bias, **attrs)


@pytest.mark.parametrize("seed", range(48))
def test_attention_equals_the_kernel(seed):
    """The values are the kernel's. The gradients are those of a float64 reference that has them."""
    entry = random_attention(np.random.default_rng(seed))
    model, feeds = entry.model(dynamic=seed % 2), entry.feeds()
    expected, reference = runner(model)(feeds)["y0"], Evaluator(model)
    cotangent = cotangent_for(expected)
    found = runner(onnx_ops.gradient(model, "y0", entry.wrt))(feeds | {"y0_grad": cotangent})
    # Beside -10000, float32 holds a score to 1e-3.
    np.testing.assert_allclose(found["y0"], expected, atol=3e-3)
    np.testing.assert_allclose(reference.run(feeds)["y0"], expected, atol=3e-3)
    for name in entry.wrt:
        step = cotangent_for(feeds[name]).astype(np.float64) * 1e-5
        ahead, behind = (
            np.nan_to_num(reference.run(feeds, shifts={name: shift})["y0"])
            for shift in (step, -step)
        )
        slope, claim = np.vdot(ahead - behind, cotangent) / 2, np.vdot(found[f"{name}_grad"], step)
        assert abs(claim - slope) < 3e-3 * (abs(slope) + 1e-5), name


def test_onnx_attention_gives_a_row_of_the_lowest_number_no_gradient():
    mask = np.float32([[0, LOWEST], [LOWEST, LOWEST]])
    parts = [values(1, 1, 2, 2, seed=seed) for seed in range(3)]
    entry = row("Attention", *parts, fixed(mask), opset=23)
    cotangent = cotangent_for(parts[0])
    claims = gradients_of(entry, cotangent=cotangent)
    assert_right(runner(entry.model()), entry.feeds(), "y0", cotangent, claims)


def test_onnx_attention_stops_where_the_kernel_is_not_causal():
    query, keys = values(1, 1, 1, 2), values(1, 1, 2, 2)
    entry = row("Attention", query, keys, keys, None, keys, keys, opset=23, outputs=3, is_causal=1)
    with pytest.raises(Exception, match="ignores is_causal"):
        gradients_of(entry, dynamic=True)


def test_a_form_without_a_lowering_is_refused_by_name():
    packed = row("MultiHeadAttention", values(2, 3, 2, 3, 4), domain="com.microsoft", num_heads=2)
    model = packed.model()
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    with pytest.raises(onnx_ops.GradientError, match=r"com\.microsoft\.MultiHeadAttention"):
        onnx_ops.gradient(model, wrt=["x0"])
