"""Files that onnxruntime's optimiser wrote have the gradients of the files that it read."""

import math

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnx_ops
from onnx_ops import graph
from onnx_ops.graph import op
from tests.rules.differences import cotangent_for, runner
from tests.rules.rows import row, values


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
    assert {node.domain for node in lowered.graph.node} == {""}
    found, expected = runner(lowered)(feeds), runner(onnx_ops.gradient(original, wrt=wrt))(feeds)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-5, err_msg=name)


def test_a_form_without_a_lowering_is_refused_by_name():
    packed = row("MultiHeadAttention", values(2, 3, 2, 3, 4), domain="com.microsoft", num_heads=2)
    model = packed.model()
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    with pytest.raises(onnx_ops.GradientError, match=r"com\.microsoft\.MultiHeadAttention"):
        onnx_ops.gradient(model, wrt=["x0"])
