"""Operators that are called on NumPy arrays return their numbers."""

import numpy as np
import pytest

import onnx_ops
from onnx_ops import InputError, graph, ops
from tests.rules.differences import runner

ROWS, OFFSETS = np.array([[1.0], [2.0], [6.0]]), [0, 1, 3]


@pytest.mark.parametrize("name", [name for name in ops.OPERATORS if not name.endswith("_grad")])
def test_each_operator_gives_what_its_numpy_function_does(name):
    operator = ops.OPERATORS[name]
    inputs = operator.sample(dtype=np.float64 if operator.values else None)
    found, expected = operator(**inputs), operator.reference(inputs)
    found = found if isinstance(found, tuple) else (found,)
    for x, y in zip((x for x in found if x is not None), expected.values(), strict=True):
        assert isinstance(x, np.ndarray) and (x.dtype, x.shape) == (y.dtype, y.shape)
        np.testing.assert_allclose(x, y, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("impl", ["graph", "python"])
def test_the_arrays_type_is_kept_and_the_guards_run(impl):
    for dtype in (np.float32, np.float64):
        out = ops.sequence_pool(ROWS.astype(dtype), OFFSETS, pool_type="average", impl=impl)
        assert out.dtype == dtype and out.tolist() == [[1], [4]]
    with pytest.raises(InputError, match=r"^sequence_pool: offsets must"):
        ops.sequence_pool(ROWS, [0, 2, 1, 3], impl=impl)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 1.5, 3], "do not fit int64"),
        ([[0, 3]], "must have the shape"),
        ([[0], [1, 3]], "differ in length"),
        (["0", "3"], "must hold numbers"),
        (None, "'offsets' is missing"),
    ],
)
def test_bad_arrays(offsets, message):
    with pytest.raises(InputError, match=message):
        ops.sequence_pool(ROWS, offsets)


def test_a_users_operator_needs_no_graph():
    @onnx_ops.operator
    def scaled(x, factor=2.0):
        return x * factor

    assert scaled(ROWS, factor=3).tolist() == [[3], [6], [18]]


def test_the_results_still_serve_in_a_graph():
    x = graph.input("x", np.float32, [2, 1])
    sums = ops.sequence_pool(ROWS.astype(np.float32), OFFSETS, pool_type="sum")
    assert isinstance(ops.sequence_pool(x, np.array([0, 2])), graph.Tensor)
    found = runner(graph.build([x], {"sums": sums, "y": sums + x}))({"x": np.ones((2, 1), "f")})
    assert found["sums"].tolist() == [[1], [8]] and found["y"].tolist() == [[2], [9]]


def test_the_results_keep_the_methods_of_a_tensor():
    ids = graph.input("ids", np.int64, [3])
    sums = ops.sequence_pool(ROWS.astype(np.float32), OFFSETS, pool_type="sum")
    assert (sums.rank, sums.sizes(), type(sums.sum())) == (2, [2, 1], np.float32)
    outputs = {"picked": sums[ids], "wider": (2 * sums).unsqueeze(0), "named": sums.named("s") + 1}
    found = runner(graph.build([ids], outputs))({"ids": np.array([1, 1, 0])})
    assert [x.tolist() for x in found.values()] == [[[8], [8], [1]], [[[2], [16]]], [[2], [9]]]
