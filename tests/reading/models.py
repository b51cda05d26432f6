"""Models in ONNX's text syntax, and plain onnxruntime as the oracle."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

import onnx_ops


def noise(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


def parse(text, opset=18, ir_version=8, **weights):
    domains = '"ai.onnx.ml": 1, "com.microsoft": 1, "custom": 1'
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, {domains}]>\n'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    return model


def run(model, feeds):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = ort.InferenceSession(source, options)
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, feeds), strict=True))


def assert_same_outputs(actual, expected):
    for name, value in expected.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], value, rtol=1e-5, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], value)


def assert_input_gradient(model, x, step=2**-8):
    """The gradient of `y` for `x` is that of onnxruntime's kernels, by central differences."""
    expected = run(model, {"x": x})
    cotangent = noise(*expected["y"].shape, seed=1)
    results = run(onnx_ops.gradient(model, of="y", wrt="x"), {"x": x, "y_grad": cotangent})
    assert_same_outputs(results, expected)
    slopes = []
    for move in np.eye(x.size, dtype=x.dtype).reshape(-1, *x.shape) * step:
        up, down = (run(model, {"x": x + sign * move})["y"] for sign in (1, -1))
        slopes.append(np.vdot(up - down, cotangent) / (2 * step))
    np.testing.assert_allclose(results["x_grad"].ravel(), slopes, rtol=5e-3, atol=2e-3)
