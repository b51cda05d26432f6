"""The NumPy evaluator agrees with onnxruntime, and keeps float64 throughout."""

# One row for each node reads best.
# ruff: noqa: E501

import numpy as np
import pytest

import onnx_ops
from onnx_ops.validation.reference import Evaluator, NoReference
from tests.validation.models import noise, parse

IMAGE, STEPS = (2, 4, 7, 6), (5, 3, 4)
LENGTHS = np.array([5, 0, 2], np.int32)
NONE = np.zeros(0, np.float32)


def floats(*values):
    return np.array(values, np.float32)


# The node, the shape of `x`, its other inputs, and the opset.
NODES = [
    ("Conv<group=2, strides=[2,1], dilations=[1,2], pads=[1,0,2,1]>", IMAGE, [(6, 2, 3, 2), (6,)], 18),
    ('Conv<group=4, strides=[2,2], auto_pad="SAME_LOWER">', IMAGE, [(8, 1, 2, 3)], 18),
    ("ConvTranspose<group=2, strides=[2,3], pads=[1,0,0,1], output_padding=[1,0]>", IMAGE, [(4, 3, 3, 2)], 18),
    ('ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">', IMAGE, [(4, 3, 3, 3)], 18),
    ("MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0], ceil_mode=1>", IMAGE, [], 18),
    ("AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>", IMAGE, [], 18),
    ("AveragePool<kernel_shape=[2,3], pads=[1,1,0,1], count_include_pad=1>", IMAGE, [], 18),
    ("LpPool<kernel_shape=[2,2], p=3>", IMAGE, [], 18),
    ("GlobalLpPool", IMAGE, [], 18),
    ("LRN<size=3, alpha=0.5>", IMAGE, [], 18),
    ("BatchNormalization", IMAGE, [(4,), (4,), (4,), floats(1, 2, 3, 4)], 12),
    ("GroupNormalization<num_groups=2>", IMAGE, [(4,), (4,)], 21),
    ("LayerNormalization<axis=2>", IMAGE, [(7, 6), (7, 6)], 18),
    ("Softmax<axis=1>", IMAGE, [], 11),
    ("LogSoftmax<axis=0>", IMAGE, [], 13),
    ("Erf", IMAGE, [], 18),
    ('Gelu<approximate="tanh">', IMAGE, [], 20),
    ("Cast<to=1>", IMAGE, [], 18),
    ("Pad", IMAGE, [np.array([0, 0, -2, 1, 0, 1, 1, -1]), np.array(0.5, np.float32)], 18),
    ('Pad<mode="reflect", pads=[0,0,2,1,0,0,1,0]>', IMAGE, [], 10),
    ("Resize", IMAGE, [NONE, floats(1, 1, 0.7, 2.5)], 18),
    ('Resize<mode="linear", coordinate_transformation_mode="align_corners">', IMAGE, [NONE, floats(1, 1, 2, 3)], 18),
    ('Resize<mode="cubic", exclude_outside=1>', IMAGE, [NONE, floats(1, 1, 1.5, 0.5)], 18),
    ('GridSample<mode="cubic", padding_mode="reflection">', (2, 3, 3, 2), [(2, 4, 4, 2)], 20),
    ('GridSample<padding_mode="border", align_corners=1>', IMAGE, [(2, 4, 4, 2)], 16),
    ('Upsample<mode="linear">', IMAGE, [floats(1, 1, 2, 2)], 9),
    ('ScatterElements<axis=1, reduction="add">', (2, 3), [np.array([[0, 0], [2, -1]]), (2, 2)], 18),
    ("GatherND<batch_dims=1>", (2, 3, 2), [np.array([[1], [2]])], 18),
    ('RNN<hidden_size=2, direction="reverse", activations=["Relu"]>', STEPS, [(1, 2, 4), (1, 2, 2), (1, 4), LENGTHS], 18),
    ('GRU<hidden_size=2, direction="bidirectional">', STEPS, [(2, 6, 4), (2, 6, 2), (2, 12), LENGTHS], 18),
    ("GRU<hidden_size=2, linear_before_reset=1>", STEPS, [(1, 6, 4), (1, 6, 2), (1, 12), LENGTHS, (1, 3, 2)], 18),
    ("LSTM<hidden_size=2>", STEPS, [(1, 8, 4), (1, 8, 2), (1, 16), LENGTHS, (1, 3, 2), (1, 3, 2), (1, 6)], 18),
    ("com.microsoft.BiasGelu", STEPS, [(4,)], 18),
    ("com.microsoft.FusedMatMul<transB=1, alpha=0.5>", STEPS, [(2, 4)], 18),
    ("com.microsoft.SkipLayerNormalization", STEPS, [STEPS, (4,), (4,), (4,)], 18),
]  # fmt: skip


@pytest.mark.parametrize(("node", "shape", "others", "opset"), NODES, ids=[n[0] for n in NODES])
def test_kernel(node, shape, others, opset):
    weights = {f"w{index}": value for index, value in enumerate(others)}
    call = f"{node}({', '.join(['x', *weights])})"
    model = parse(f"g (float{list(shape)} x) => (float[] y) {{ y = {call} }}", opset, **weights)
    x, direction = noise(np.random.default_rng(1), (2, *shape))
    evaluator = Evaluator(model)
    y = evaluator.run({"x": x})["y"]
    (expected,) = onnx_ops.session(model, threads=1).run(None, {"x": x})
    assert y.shape == expected.shape
    np.testing.assert_allclose(y, expected, atol=2e-5)
    # One rounding to float32 anywhere would swallow the shorter step.
    short, long = (
        (evaluator.run({"x": x}, shifts={"x": step * direction.astype(float)})["y"] - y) / step
        for step in (1e-9, 1e-7)
    )
    assert np.abs(long).max() > 0.01
    np.testing.assert_allclose(short, long, atol=1e-3)


def test_control_flow_and_functions():
    model = parse("""
        g (float[4, 2] x, int64 trips) => (float[2] last, float[2, 4] rows, float[n, 2] stacked) {
            start = ReduceMax<keepdims=0>(x, first)
            last, rows = Scan<num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
                body = b (float[2] s, float[2] r) => (float[2] t, float[2] u) {
                    t = local.leaky<slope=0.3>(s, r)
                    u = Neg(t)
                }>(start, x)
            unused, stacked = Loop<body = b (int64 i, bool c, float[2] s)
                => (bool d, float[2] t, float[2] u) {
                    d = Identity(c)
                    t = Mul(s, last)
                    u = Identity(s)
                }>(trips, , start)
        }
        <domain: "local", opset_import: ["" : 18]>
        leaky <slope> (a, b) => (c) { d = Sub(b, a)  c = LeakyRelu<alpha: float = @slope>(d) }
    """, first=np.array([0]))  # fmt: skip
    session = onnx_ops.session(model, threads=1)
    for trips in (0, 3):
        feeds = {"x": noise(np.random.default_rng(0), (4, 2)), "trips": np.array(trips)}
        pairs = zip(Evaluator(model).run(feeds).values(), session.run(None, feeds), strict=True)
        for ours, theirs in pairs:
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_arithmetic_on_sizes_rounds_as_the_file_says():
    model = parse("""
        g (float[10] x) => (int64[1] n) <float scale = {0.7}> {
            size = Shape(x)  wide = Cast<to=1>(size)  part = Mul(wide, scale)  n = Cast<to=7>(part)
        }
    """)
    assert Evaluator(model).run({"x": np.zeros(10, np.float32)})["n"] == 7


def test_a_foreign_node_is_named():
    model = parse("g (float[2] x) => (float[2] y) { y = local.Mystery(x) }")
    with pytest.raises(NoReference, match=r"local\.Mystery"):
        Evaluator(model).run({"x": np.zeros(2, np.float32)})
