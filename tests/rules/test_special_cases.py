"""What finite differences on one thread cannot check: races, random masks and refusals."""

import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto, parser

import onnx_ops
from onnx_ops import ops
from onnx_ops.autodiff.gradient import gradients
from onnx_ops.autodiff.rules._routing import at_opset
from onnx_ops.graph import op
from onnx_ops.ops.ragged import ragged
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


@pytest.mark.parametrize("wrt", [["s", "v"], ["s", "v", "p"]])
def test_a_fully_masked_row_gives_the_scores_no_gradient(wrt):
    """Without `p` in `wrt`, the product and the Softmax are differentiated as one."""
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (float[1,2,2] s, float[1,2,2] v, float[1,2,2] mask) => (float[1,2,2] y) <float z = {0}> {
            a = Add(s, mask)  p = Softmax(a)  o = MatMul(p, v)
            n = IsNaN(o)  y = Where(n, z, o) }""")
    s, v, g = (values(1, 2, 2, seed=seed) for seed in range(3))
    feeds = {"s": s, "v": v, "y_grad": g, "mask": np.float32([[[0, 0], [-np.inf, -np.inf]]])}
    found = runner(onnx_ops.gradient(model, wrt=wrt))(feeds)
    p = np.exp(s[0, 0]) / np.exp(s[0, 0]).sum()
    expected = (np.diag(p) - np.outer(p, p)) @ v[0] @ g[0, 0]
    np.testing.assert_allclose(found["s_grad"][0], [expected, [0, 0]], atol=1e-6)
    if "p" not in wrt:
        np.testing.assert_allclose(found["v_grad"][0], np.outer(p, g[0, 0]), atol=1e-6)


def test_guards_and_ctc_keep_the_axes_that_may_be_empty(tmp_path):
    """CUDA fails where a reduction drops an axis of length 0."""

    def loss(logits, labels, frames, lengths, offsets):
        return ops.warpctc(logits, labels, frames, lengths)[0], ragged.checked_offsets(offsets)

    ones = np.ones(2, np.int64)
    entry = built(
        "ctc", loss, values(3, 2, 4), ones[:, None], ones * 3, ones, np.zeros(1, np.int64)
    )
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(entry.model(dynamic=True).SerializeToString(), options)
    session.run(None, entry.feeds())
    events = json.loads(Path(session.end_profiling()).read_text())
    shapes = [
        [next(iter(args[f"{side}_type_shape"][0].values())) for side in ("input", "output")]
        for args in (event.get("args", {}) for event in events)
        if args.get("op_name", "").startswith("Reduce")
    ]
    empty = [(before, after) for before, after in shapes if 0 in before]
    assert empty and all(len(before) == len(after) for before, after in empty)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: op.DFT(x),
        lambda x: op.DFT(x, 5, axis=2, inverse=1),
        lambda x: op.STFT(x[0, :, :, :1], 1, None, 2),
        lambda x: op.GridSample(x, op.Sin(x)),
        lambda x: op.GridSample(x, op.Sin(x), mode="bicubic"),
    ],
)
def test_a_node_of_opset_18_keeps_its_meaning_in_a_file_of_opset_20(function):
    def with_gradient(x):
        y = function(x)
        return [y, *gradients(op.Sin(y), [x])]

    x = values(2, 3, 4, 2)
    old, new = (runner(built("both", with_gradient, x, opset=n).model()) for n in (18, 20))
    for name, expected in old({"x0": x}).items():
        np.testing.assert_allclose(new({"x0": x})[name], expected, atol=1e-5)
