"""Empty, extreme and large inputs of log_softmax, gru_unit, sequence_expand and sequence_unpad."""

import numpy as np
import pytest

from onnx_ops import export_op, ops
from tests.ops.helpers import assert_all_close, assert_close, run, run_model

pytestmark = pytest.mark.usefixtures("both_paths")


def agrees(operator, inputs, **attrs):
    outputs = operator.reference(inputs, **attrs)
    main = operator.outputs[0].name
    noise = np.random.default_rng(0).standard_normal(outputs[main].shape) * 4
    cotangent = noise.astype(outputs[main].dtype)
    known = inputs | outputs | {f"{main}_grad": cotangent}
    taken = {slot.name: known.get(slot.name) for slot in operator.grad.inputs}
    found = run(operator.name, inputs, cotangent=cotangent, **attrs)
    assert_all_close(found, outputs | operator.grad.reference(taken, **attrs))
    return found


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_softmax_is_not_clamped(dtype):
    x = np.array([[0, -100, -np.inf]], dtype)
    assert_close(agrees(ops.log_softmax, {"x": x})["out"], x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row", [[1, np.nan, 2], [1, np.inf, 2], [-np.inf] * 3])
def test_log_softmax_of_an_undefined_row_has_nan(row, dtype):
    out = run("log_softmax", {"x": np.array([row, [0, 0, 0]], dtype)})["out"]
    assert np.isnan(out[0]).all()
    assert_close(out[1], np.full(3, -np.log(3), dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [{"B": 0}, {"B": 1, "D": 1}])
def test_gru_unit_on_the_smallest_batches(size, dtype):
    agrees(ops.gru_unit, ops.gru_unit.sample(0, dtype, sizes=size))


@pytest.mark.parametrize("shape", [(3, 4), (3, 0, 2), (0, 4, 2), (3, 4, 0)])
def test_sequence_unpad_without_any_row(shape):
    inputs = {"x": np.ones(shape, np.float32), "lengths": np.zeros(shape[0], np.int64)}
    found = agrees(ops.sequence_unpad, inputs)
    assert found["out"].shape == (0, *(shape[2:] or [1]))


def test_sequence_unpad_ignores_nan_in_the_padding():
    x = np.float32([[1, np.nan], [2, 3]])
    found = agrees(ops.sequence_unpad, {"x": x, "lengths": np.array([1, 2])})
    assert found["out"].tolist() == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("x_offsets", "ref_offsets"), [([0], [0]), ([0, 0, 0], [0, 2, 3]), (None, [0])]
)
def test_sequence_expand_without_any_row(x_offsets, ref_offsets):
    inputs = {"x": np.ones((0, 2), np.float32), "ref_offsets": np.array(ref_offsets)}
    if x_offsets is not None:
        inputs["x_offsets"] = np.array(x_offsets)
    assert agrees(ops.sequence_expand, inputs)["out"].shape == (0, 2)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
@pytest.mark.parametrize("most_copies", [4, 3000])
def test_sequence_expand_of_many_rows(most_copies, dtype):
    """Few copies of each sequence, and very many of one, take different paths."""
    rng = np.random.default_rng(0)
    lengths, copies = rng.integers(0, 6, 900), rng.integers(0, 4, 900)
    lengths[7], copies[7] = 3, most_copies
    inputs = {
        "x": rng.integers(-9, 9, (lengths.sum(), 4, 4)).astype(dtype),
        "x_offsets": np.cumsum([0, *lengths]),
        "ref_offsets": np.cumsum([0, *copies]),
    }
    agrees(ops.sequence_expand, inputs)


def test_the_examples_may_include_the_cotangent():
    feeds = {"x": np.zeros(2), "out_grad": np.array([1.0, 0])}
    found = run_model(export_op("log_softmax", feeds, grad=True), feeds)
    assert_close(found["x_grad"], np.array([0.5, -0.5]))


def test_large_integers_stay_exact():
    big = 2**60 + 1
    inputs = {"x": np.array([[big]]), "ref_offsets": np.array([0, 2])}
    for impl in ops.sequence_expand.impls:
        if impl == "python":
            pytest.importorskip("onnxruntime_extensions")
        found = run("sequence_expand", inputs, cotangent=np.array([[big], [2]]), impl=impl)
        assert (found["out"].tolist(), found["x_grad"].tolist()) == ([[big]] * 2, [[big + 2]])
