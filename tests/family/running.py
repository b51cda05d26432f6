"""Run functions of tensors, exported operators and their references on arrays."""

import numpy as np

from onnx_ops import graph, ops
from tests.ops import helpers


def compiled(function, *examples):
    """`function` as a callable on arrays of the examples' types and ranks, and of any size."""
    arrays = [np.asarray(example) for example in examples]
    inputs = [graph.input(f"in{i}", x.dtype, [None] * x.ndim) for i, x in enumerate(arrays)]
    results = function(*inputs)
    single = isinstance(results, graph.Tensor)
    outputs = {f"out{i}": y for i, y in enumerate([results] if single else results)}
    session = helpers.open_session(graph.build(inputs, outputs))

    def call(*values):
        found = session.run(None, {f"in{i}": np.asarray(x) for i, x in enumerate(values)})
        return found[0] if single else found

    return call


def run(function, *arrays):
    return compiled(function, *arrays)(*arrays)


def run_operator(name, inputs, **attrs):
    """With a cotangent among `inputs`, the gradients are returned too."""
    operator, given = ops.OPERATORS[name], dict(inputs)
    cotangent = given.pop(f"{operator.outputs[0].name}_grad", None)
    return helpers.run(name, given, cotangent=cotangent, impl=operator.impls[0], **attrs)


def reference(name, inputs, **attrs):
    """What `run_operator` should return, by NumPy."""

    def evaluate(operator, known):
        return operator.reference({x.name: known.get(x.name) for x in operator.inputs}, **attrs)

    found = evaluate(ops.OPERATORS[name], inputs)
    if any(key.endswith("_grad") for key in inputs):
        found |= evaluate(ops.OPERATORS[name].grad, inputs | found)
    return found


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    helpers.assert_all_close(found, expected)
