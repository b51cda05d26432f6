import operator

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from onnx_ops import GraphError, graph
from onnx_ops.graph import op
from tests.family.running import run
from tests.ops.helpers import open_session

X = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
BINARY = "add sub mul floordiv mod lt le gt ge".split()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_arithmetic_is_numpys(dtype):
    a, b = np.array([[-7], [-2], [3], [8]], dtype), np.array([-3, 2, 3], dtype)
    functions = [getattr(operator, name) for name in BINARY]
    if a.dtype.kind == "f":
        functions += [operator.truediv, operator.pow]

    def everything(x, y):
        pairs = [(x, y), (x, 2), (2, y), (a, y), (x, b)]
        return [function(*pair) for function in functions for pair in pairs] + [-x, abs(x)]

    for found, expected in zip(run(everything, a, b), everything(a, b), strict=True):
        assert_allclose(found, expected, rtol=1e-6, strict=True)


def test_logic_and_matrix_products():
    def everything(x):
        return [(x > 5) & (x < 20), (x < 5) | ~(x < 20), x @ X[0].T, X[0].T @ x]

    for found, expected in zip(run(everything, X), everything(X), strict=True):
        assert_array_equal(found, expected, strict=True)


def test_a_python_float_keeps_double_precision():
    assert run(lambda x: x * 0.1, np.ones(1))[0] == 0.1


INDICES = [
    np.s_[1], np.s_[-1], np.s_[1, 2, 3], np.s_[:, 2], np.s_[..., -2], np.s_[1, ..., None],
    np.s_[1:], np.s_[:-1, 1:3], np.s_[::2], np.s_[::-1], np.s_[:, 3:0:-2], np.s_[..., -2::-1],
    np.s_[2:1], np.s_[-9:9], np.s_[None], np.s_[:, None, 1, None], np.s_[0, 1:, ::-1], np.s_[...],
    np.s_[:, [2, 0]], np.s_[np.array([[0], [2]])], np.s_[np.int64(1)], np.s_[1, :, [0, 4]],
    np.s_[[0, 1], [2, 3]], np.s_[:, [True, False, True, False]],
]  # fmt: skip


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_indexing_is_numpys_or_is_refused(index):
    try:
        found = run(lambda x: x[index], X)
    except GraphError:
        assert any(isinstance(item, list) for item in index), "plain indices must work"
    else:
        assert_array_equal(found, X[index], strict=True)


def test_indexing_by_tensors():
    def everything(x, rows, at):
        return [x[rows], x[:, rows], x[at], x[at:, : at + 1], x[rows, at], x[..., at::2]]

    values = X, np.array([[2, -1], [0, 0]]), np.array(1)
    for found, expected in zip(run(everything, *values), everything(*values), strict=True):
        assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("axes", [None, 1, -1, (0, 2), ()])
def test_reductions(name, axes):
    def both(x):
        return [getattr(x, name)(axes, keepdims=keep) for keep in (False, True)]

    for found, expected in zip(run(both, X), both(X), strict=True):
        assert_allclose(found, expected, rtol=1e-6, strict=True)


def test_shape_methods_follow_dynamic_sizes():
    def everything(x):
        a, b, c = x.sizes()
        return [x.reshape(a * b, c), x.transpose(2, 0, -2), x.swapaxes(0, -1), x.unsqueeze(1)]

    for x in (X, X[:0]):
        expected = [x.reshape(len(x) * 4, 5), x.transpose(2, 0, 1), x.swapaxes(0, -1), x[:, None]]
        for found, wanted in zip(run(everything, x), expected, strict=True):
            assert_array_equal(found, wanted, strict=True)


def test_operators_with_several_outputs():
    values, indices = run(lambda x: op.TopK.all(x, [2]), X)
    assert_array_equal(values, X[..., :2:-1])
    assert_array_equal(indices, np.broadcast_to([4, 3], (3, 4, 2)))
    parts = run(lambda x: op.Split.all(x, [1, 3], axis=1), X)
    assert [part.shape for part in parts] == [(3, 1, 5), (3, 3, 5)]


def test_a_model_has_the_names_and_axes_that_were_given():
    x = graph.input("x", np.float32, ["batch", 3])
    hidden = (x @ graph.weight("w", np.ones((3, 2), np.float32))).named("hidden")
    graph.weight("unused", np.ones(2))
    model = graph.build([x], {"y": op.Relu(hidden), "again": x})
    onnx.checker.check_model(model, full_check=True)
    session = open_session(model)
    assert [(v.name, v.shape) for v in session.get_inputs()] == [("x", ["batch", 3])]
    assert [(v.name, v.shape) for v in session.get_outputs()] == [
        ("y", ["batch", 2]),
        ("again", ["batch", 3]),
    ]
    assert [tensor.name for tensor in model.graph.initializer] == ["w"]
    assert "hidden" in {name for node in model.graph.node for name in node.output}


def test_a_guard_stops_the_run_with_its_message():
    def root(x):
        return op.Sqrt(graph.guarded(x, x < 0, "x must not be negative"))

    assert run(root, np.array([4.0])) == 2
    with pytest.raises(Exception, match="x must not be negative"):
        run(root, np.array([4.0, -1.0]))


MISTAKES = {
    "Did you mean 'Relu'": lambda x: op.ReLU(x),
    "Did you mean 'axis'": lambda x: op.Softmax(x, axes=1),
    "MatMul": lambda x: x @ np.ones((4, 2), np.float32),
    "Add": lambda x: x + np.ones(4, np.float32),
    "Mul": lambda x: x * x.astype(np.float64),
    "Concat": lambda x: op.Concat(x, x),
    "Softmax": lambda x: op.Softmax(x, axis=2),
    "Relu": lambda x: op.Relu(x, x),
    "ReduceSum": lambda x: x.sum(2),
    "Reshape": lambda x: x[0].reshape(2, 2),
    "Transpose": lambda x: x.transpose(1, 0, 2),
    "has no axis 2": lambda x: x.size(2),
    "3 indices": lambda x: x[0, 0, 0],
    "5": lambda x: x[:, 5],
    "floating-point": lambda x: x.astype(np.int64) / 2,
    "does not fit": lambda x: x.astype(np.int64) * 0.5,
    "no value yet": lambda x: max(x, 0),
    "cannot be unpacked": lambda x: [*op.TopK(x, [1])],
    "neither a tensor": lambda x: x + "1",
    "not a shape": lambda x: graph.input("y", np.float32, [-1, 3]),
    "not among the inputs": lambda x: graph.build([], {"y": -x}),
    "not an input": lambda x: graph.build([-x], {"y": x}),
    "named 'x'": lambda x: graph.build([x], {"x": -x}),
    "named 'w'": lambda x: graph.build(
        [x], {"y": x * graph.weight("w", 1.0) + graph.weight("w", 2.0)}
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_fails_at_the_line_that_makes_it(message):
    mistake = MISTAKES[message]
    with pytest.raises(GraphError, match=message):
        mistake(graph.input("x", np.float32, ["batch", 3]))
