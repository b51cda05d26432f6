"""What finite differences on one thread cannot check: races, random masks and refusals."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto

import onnx_ops
from onnx_ops.autodiff.rules._routing import at_opset
from tests.rules.differences import runner
from tests.rules.rows import built, row, sized, values


@pytest.mark.parametrize("op_type", ["Gather", "GatherND"])
def test_repeated_indices_add_up_exactly_on_two_threads(op_type):
    rng = np.random.default_rng(0)
    indices = rng.integers(0, 3, 4096)
    cotangent = rng.integers(-8, 9, (4096, 64)).astype(np.float32)  # whole, so sums are exact
    expected = np.zeros((3, 64), np.float32)
    np.add.at(expected, indices, cotangent)
    entry = row(op_type, values(3, 64), indices if op_type == "Gather" else sized(indices[:, None]))
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = onnx_ops.gradient(entry.model(dynamic=True), wrt=["x0"])
    session = ort.InferenceSession(model.SerializeToString(), options)
    for _ in range(200):
        (found,) = session.run(["x0_grad"], entry.feeds() | {"y0_grad": cotangent})
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("ratio", [None, 0.25, np.float32(0.75)])
def test_dropout_uses_the_mask_of_the_forward_pass(ratio, outputs):
    x = values(50, 20)
    entry = row("Dropout", x, ratio, True, outputs=outputs)
    run = runner(onnx_ops.gradient(entry.model(dynamic=True), "y0", ["x0"]))
    for _ in range(3):
        results = run(entry.feeds() | {"y0_grad": x})
        assert abs((results["y0"] == 0).mean() - (ratio or 0.5)) < 0.1
        np.testing.assert_allclose(results["x0_grad"], results["y0"], rtol=1e-6)


def test_a_scatter_with_repeated_indices_credits_the_update_that_is_kept():
    entry = row("ScatterElements", values(2), np.array([1, 1]), np.float32([5, 7]))
    gradient = onnx_ops.gradient(entry.model(), wrt=entry.wrt)
    results = runner(gradient)(entry.feeds() | {"y0_grad": np.float32([1, 1])})
    assert results["y0"][1] == np.vdot(results["x2_grad"], [5, 7])
    assert results["x0_grad"].tolist() == [1, 0]


def test_a_round_trip_through_8_bits_is_refused():
    def squeeze(x):
        return at_opset(19, "Cast", at_opset(19, "Cast", x, to=TensorProto.FLOAT8E5M2), to=1)

    with pytest.raises(onnx_ops.GradientError, match=r"(?s)Cast.*float32 model"):
        onnx_ops.gradient(built("float8", squeeze, values(3)).model(), wrt=["x0"])
