"""Run a function of tensors on arrays."""

import numpy as np
import onnxruntime as ort

from onnx_ops import graph


def plain_session(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options)


def compiled(function, *examples):
    """`function` as a callable on arrays of the examples' types and ranks, and of any size."""
    arrays = [np.asarray(example) for example in examples]
    inputs = [graph.input(f"in{i}", x.dtype, [None] * x.ndim) for i, x in enumerate(arrays)]
    results = function(*inputs)
    single = isinstance(results, graph.Tensor)
    outputs = {f"out{i}": y for i, y in enumerate([results] if single else results)}
    session = plain_session(graph.build(inputs, outputs))

    def call(*values):
        found = session.run(None, {f"in{i}": np.asarray(x) for i, x in enumerate(values)})
        return found[0] if single else found

    return call


def run(function, *arrays):
    return compiled(function, *arrays)(*arrays)
