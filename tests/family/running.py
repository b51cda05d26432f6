"""Run a function of tensors on arrays."""

import numpy as np
import onnxruntime as ort
from numpy.testing import assert_allclose

import onnx_ops
from onnx_ops import export_op, graph, ops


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


def operator_runner(name, examples, *, grad=False, **attrs):
    """The exported operator as a function from inputs by name to outputs by name."""
    if "graph" in ops.OPERATORS[name].impls:
        session = plain_session(export_op(name, examples, grad=grad, **attrs))
    else:
        session = onnx_ops.session(export_op(name, examples, impl="python", **attrs), threads=1)
    names = [output.name for output in session.get_outputs()]

    def call(inputs):
        feeds = {key: np.asarray(value) for key, value in inputs.items()}
        return dict(zip(names, session.run(None, feeds), strict=True))

    return call


def run_operator(name, inputs, **options):
    """With a cotangent among `inputs`, the gradients are returned too."""
    examples = {key: value for key, value in inputs.items() if not key.endswith("_grad")}
    return operator_runner(name, examples, grad=len(examples) < len(inputs), **options)(inputs)


def reference(name, inputs, **attrs):
    """What `run_operator` should return, by NumPy."""
    operator = ops.OPERATORS[name]
    found = operator.reference(
        {slot.name: inputs.get(slot.name) for slot in operator.inputs}, **attrs
    )
    if any(key.endswith("_grad") for key in inputs):
        known = inputs | found
        needed = {slot.name: known.get(slot.name) for slot in operator.grad.inputs}
        found |= operator.grad.reference(needed, **attrs)
    return found


def assert_same(found, expected, tolerance=1e-9):
    assert found.keys() == expected.keys()
    for name in found:
        assert_allclose(
            found[name], expected[name], tolerance, tolerance, err_msg=name, strict=True
        )
