"""Small models and batches that the training tests share."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from onnx_ops import cli, graph
from onnx_ops.graph import op


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def parse(text, opset=18, producer="", **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]>\n{text}')
    model.producer_name = producer
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in initializers.items()
    )
    return model


def stored(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def plain_session(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model, feeds):
    session = model if isinstance(model, ort.InferenceSession) else plain_session(model)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def classifier(seed=0, hidden=8, batch="batch"):
    """Four features to three probabilities."""
    x = graph.input("x", np.float32, [batch, 4])
    layer = op.Tanh(x @ graph.weight("w1", noise(seed, 4, hidden)) + graph.weight("b1", [0.0]))
    logits = layer @ graph.weight("w2", noise(seed + 1, hidden, 3) / hidden**0.5)
    return graph.build([x], {"y": op.Softmax(logits)})


def two_layers(seed=0):
    """Four features to three logits, through the inner value `hidden`, as an exporter writes it."""
    shapes = {"body.weight": (4, 5), "body.bias": (5,), "head.weight": (5, 3), "head.bias": (3,)}
    model = parse(
        """exported (float[batch, 4] x) => (float[batch, 3] y) {
            sum = Gemm(x, "body.weight", "body.bias")
            hidden = Tanh(sum)
            y = Gemm(hidden, "head.weight", "head.bias")
        }""",
        opset=13,
        producer="an exporter",
        **{name: noise(seed + i, *shape) / 2 for i, (name, shape) in enumerate(shapes.items())},
    )
    onnx.helper.set_model_props(model, {"labels": '["a", "b", "c"]'})
    return model


def classes_batch(seed, size=16):
    x = noise(seed + 100, size, 4)
    return {"x": x, "labels": x[:, :3].argmax(1)}


def tagger(axes=("batch", "time")):
    """Five features a frame to the probabilities of five classes."""
    x = graph.input("x", np.float32, [*axes, 5])
    logits = x @ graph.weight("w", noise(0, 5, 5) / 4) + graph.weight("b", noise(1, 5) / 4)
    return graph.build([x], {"y": op.Softmax(logits)})


def ctc_batch(seed, size=4):
    """Each label shows for one frame, with a blank frame after it."""
    rng = np.random.default_rng(seed)
    labels, lengths = rng.integers(1, 5, (size, 3)), rng.integers(1, 4, size)
    frames = np.zeros((size, 6), np.int64)
    frames[:, ::2] = labels * (np.arange(3) < lengths[:, None])
    x = 2 * np.eye(5, dtype=np.float32)[frames] + noise(seed, size, 6, 5) / 10
    return {"x": x, "labels": labels, "label_lengths": lengths}


def command(*arguments):
    """The exit status of `onnx-ops`."""
    with pytest.raises(SystemExit) as stop:
        cli.main([str(argument) for argument in arguments])
    return stop.value.code
