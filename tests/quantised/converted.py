"""A small network, and the files that onnxruntime's own converters make of it."""

import logging
from functools import partial

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

from tests.training.models import noise, parse

NETWORK = """g (float[n, 4, 6, 6] x) => (float[n, 8] y) {
    [conv] a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, kernel, kernel_bias)
    [relu] b = Relu(a)
    [grouped] c = Conv<group = 2>(b, grouped_kernel)
    [flatten] d = Flatten(c)
    [hidden] e = MatMul(d, first)
    [shift] f = Add(e, first_bias)
    [tanh] g = Tanh(f)
    [middle] h = MatMul(g, second)
    [head] y = Gemm<transB = 1>(h, last, last_bias)
}"""
KERNELS = {
    "kernel": (8, 4, 3, 3),
    "grouped_kernel": (8, 4, 2, 2),
    "first": (32, 48),
    "second": (48, 32),
    "last": (8, 32),
}


def network(opset=18):
    weights = {
        name: noise(seed, *shape) * np.float32(np.prod(shape[1:]) ** -0.5)
        for seed, (name, shape) in enumerate(KERNELS.items())
    }
    sizes = {"kernel_bias": 8, "first_bias": 48, "last_bias": 8}
    biases = {name: noise(size, size) / 4 for name, size in sizes.items()}
    model = parse(NETWORK, opset, **weights, **biases)
    onnx.helper.set_model_props(model, {"author": "kept"})
    return model


def batch(seed=0, size=32):
    x = noise(100 + seed, size, 4, 6, 6)
    return {"x": x, "labels": x.reshape(size, 8, -1).sum(-1).argmax(1)}


def _n_bits(source, path, **options):
    quantiser = MatMulNBitsQuantizer(onnx.load(source), **{"block_size": 16} | options)
    quantiser.process()
    onnx.save(quantiser.model.model, path)


def _bnb4(source, path, kind):
    quantiser = MatMulBnb4Quantizer(onnx.load(source), kind, 16)
    quantiser.process()
    onnx.save(quantiser.model.model, path)


def _half(source, path, keep_io_types=True):
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=keep_io_types), path)


def _q4f16(source, path):
    _n_bits(source, path)
    _half(path, path)


def _bfloat16(source, path):
    """The CPU has no arithmetic in it, so it is the type of the stored weights alone."""
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        name, values = tensor.name, numpy_helper.to_array(tensor).astype(ml_dtypes.bfloat16)
        tensor.CopyFrom(numpy_helper.from_array(values, f"{name}_stored"))
        model.graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=1))
    onnx.save(model, path)


def _static(source, path, **options):
    feeds = iter([{"x": batch()["x"]}])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    # Without `reduce_range`, a CPU that lacks VNNI overflows in these kernels.
    defaults = {"activation_type": QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(source, path, Reader(), **defaults | options)


def _dynamic(source, path, **options):
    quantization.quantize_dynamic(source, path, weight_type=QuantType.QUInt8, **options)


def _optimised(convert, source, path):
    convert(source, unfused := path.with_suffix(".unfused"))
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(unfused.read_bytes(), options)


# The gradient through these is exact.
WEIGHTS_ONLY = {
    "4 bits": partial(_n_bits, is_symmetric=True),
    "4 bits with zero points": partial(_n_bits, block_size=32),
    "4 bits as QDQ": partial(_n_bits, quant_format=QuantFormat.QDQ),
    "8 bits": partial(_n_bits, bits=8),
    "NF4": partial(_bnb4, kind=MatMulBnb4Quantizer.NF4),
    "FP4": partial(_bnb4, kind=MatMulBnb4Quantizer.FP4),
}
HALF = {
    "float16": _half,
    "float16 throughout": partial(_half, keep_io_types=False),
    "4 bits in float16": _q4f16,
    "bfloat16": _bfloat16,
}
ACTIVATIONS = {
    "dynamic": _dynamic,
    "dynamic, fused": partial(_optimised, _dynamic),
    "QDQ": _static,
    "QDQ by channel": partial(_static, per_channel=True),
    "QLinear": partial(_static, per_channel=True, quant_format=QuantFormat.QOperator),
}
FORMS = {"float32": lambda source, path: onnx.save(onnx.load(source), path)}
FORMS |= WEIGHTS_ONLY | HALF | ACTIVATIONS


def convert(form, folder, model=None):
    onnx.save(model or network(), source := folder / "float.onnx")
    logging.disable(logging.WARNING)
    try:
        FORMS[form](source, path := folder / "model.onnx")
    finally:
        logging.disable(logging.NOTSET)
    return path
