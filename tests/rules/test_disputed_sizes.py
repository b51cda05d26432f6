"""Sizes that ONNX infers wrongly reach no gradient, on a session with all of its optimisations."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import onnx_ops
from tests.rules.checks import assert_right
from tests.rules.differences import cotangent_for, runner
from tests.rules.rows import fixed, row, sized, values

END = 2**63 - 1
IMAGE, LINE = values(1, 2, 5, 5), values(1, 2, 8)
POOLS = ("MaxPool", "AveragePool", "LpPool")
DROPS_A_WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
DILATED_SAME = {"kernel_shape": [3], "dilations": [2], "opset": 19}
FLAT_HEADS = {"q_num_heads": 2, "kv_num_heads": 2, "opset": 23}

DISPUTED = [
    row("Einsum", values(1, 2, 3), values(4, 5, 3), equation="bqd,bkd->bqk"),
    row("Einsum", values(1, 3), values(2, 1), equation="ij,ij->ij"),
    row("Einsum", values(4, 2, 3), sized(values(1, 3, 2)), equation="...ij,...jk"),
    *(row(pool, IMAGE, **DROPS_A_WINDOW) for pool in POOLS),
    *(row(pool, LINE, auto_pad="SAME_UPPER", **DILATED_SAME) for pool in POOLS),
    *(row(pool, LINE, auto_pad="SAME_LOWER", strides=[3], **DILATED_SAME) for pool in POOLS),
    row("Resize", values(1, 1, 2, 10), None, [1.0, 1.0, 1.0, 0.9], mode="linear"),
    row("Resize", values(1, 1, 10, 2), None, [0.7], axes=[2]),
    row("Slice", values(4, 2), [-1], [END], [0], [-1]),
    row("Slice", values(2, 5), [3], [2**31 - 1], [-1], [-2]),
    row("ConvTranspose", LINE, values(2, 1, 2), output_shape=[7]),
    row(
        "ConvTranspose",
        LINE,
        values(2, 1, 3),
        strides=[2],
        output_padding=[1],
        auto_pad="SAME_UPPER",
    ),
    row("Attention", *[values(2, 3, 4, seed=seed) for seed in range(3)], **FLAT_HEADS),
    row("Squeeze", values(1, 3, 1), []),
    row("PRelu", values(1, 3), values(2, 1)),
    row("PRelu", values(3), values(2, 3)),
]
ORDINARY = [
    row("Einsum", values(2, 2, 3), values(2, 5, 3), equation="bqd,bkd->bqk"),
    row("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    row("AveragePool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    row("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    row("Resize", IMAGE, None, [1.0, 1.0, 2.0, 0.5]),
    row("Resize", IMAGE, None, None, [1, 2, 7, 3]),
    row("Slice", IMAGE, [-1], [-END], [2], [-1]),
    row("ConvTranspose", LINE, values(2, 1, 3), strides=[2], output_padding=[1]),
]


def name_of(entry):
    return entry.name


def unoptimised(model):
    """As `runner`, but nothing is folded or planned from inferred sizes."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse, options.intra_op_num_threads = False, 1
    options.log_severity_level = 4
    session = ort.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def with_readers_of_its_size(model):
    """`z` depends on the sizes of a tensor behind `y0`: by a mean, and by the file's own nodes."""
    tail = onnx.parser.parse_graph("""tail () => (float z) {
        t = Sin(y0)  mean = ReduceMean<keepdims=0>(t)
        shape = Shape(t)  total = ReduceSum<keepdims=0>(shape)  size = Size(t)  n = Add(total, size)
        factor = Cast<to=1>(n)  z = Mul(mean, factor) }""")
    model.graph.node.extend(tail.node)
    model.graph.output[0].CopyFrom(tail.output[0])
    return model


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("entry", DISPUTED, ids=name_of)
def test_a_gradient_file_reads_the_real_size(entry, dynamic):
    model, feeds, one = with_readers_of_its_size(entry.model(dynamic)), entry.feeds(), np.ones(())
    truth, cotangent = unoptimised(model), one.astype(np.float32)
    gradient = onnx_ops.gradient(model, "z", entry.wrt)
    onnx.checker.check_model(gradient, full_check=True)
    found = runner(gradient)(feeds | {"z_grad": cotangent})
    np.testing.assert_allclose(found["z"], truth(feeds)["z"], rtol=1e-4)
    claims = {name: found[f"{name}_grad"] for name in entry.wrt}
    assert_right(truth, feeds, "z", cotangent, claims, most=16)


@pytest.mark.parametrize("entry", ORDINARY, ids=name_of)
def test_an_ordinary_node_costs_nothing(entry):
    for dynamic in [False] if "Einsum" in entry.name else [False, True]:
        gradient = onnx_ops.gradient(entry.model(dynamic), "y0", entry.wrt)
        assert not [node.name for node in gradient.graph.node if "opaque" in node.name]


def test_the_scores_of_attention_with_a_cache_have_their_real_shape():
    new, past = values(1, 2, 3, 2), values(1, 2, 4, 2)
    entry = row("Attention", new, new, new, None, past, past, opset=23, outputs=4)
    model = entry.model(dynamic=True)
    model.graph.node.append(helper.make_node("Shape", ["y3"], ["sizes"]))
    model.graph.output.append(helper.make_empty_tensor_value_info("sizes"))
    found = runner(onnx_ops.gradient(model, "y0", ["x0"]))(entry.feeds() | {"y0_grad": new})
    assert found["sizes"].tolist() == [1, 2, 3, 7]


def test_a_range_of_floats_has_its_real_length():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (float x) => (float z) <float start = {0.1}, float limit = {2.5}> {
            steps = Range(start, limit, start)
            t = Mul(x, steps)  z = ReduceMean<keepdims=0>(t) }""")
    one = np.ones((), np.float32)
    found = runner(onnx_ops.gradient(model, "z", ["x"]))({"x": one, "z_grad": one})
    np.testing.assert_allclose(found["x_grad"], unoptimised(model)({"x": one})["z"], rtol=1e-5)


def broadcasting_einsum(query):
    """The mean over a batch, of products with one `query` that is stored once."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17]>
        g (float[batch,5,3] x) => (float[2,5] y) {
            t = Einsum<equation="bqd,bkd->bqk">(q, x)  y = ReduceMean<axes=[0], keepdims=0>(t) }""")
    model.graph.initializer.append(numpy_helper.from_array(query, "q"))
    return model


def test_the_trainer_steps_by_the_true_gradient():
    query, x, target = values(1, 2, 3), values(8, 5, 3), values(2, 5)
    trainer = onnx_ops.Trainer(broadcasting_einsum(query), loss="mse", optimizer="sgd", lr=1.0)
    trainer.step({"x": x, "targets": target})
    expected = query - 2 * (query[0] @ x.mean(0).T - target) / target.size @ x.mean(0)
    np.testing.assert_allclose(trainer.weights()["q"], expected, atol=1e-5)


def test_a_gradient_file_can_be_differentiated_again():
    x, cotangent, direction = values(8, 5, 3), values(2, 5), values(1, 2, 3, seed=1)
    first = onnx_ops.gradient(broadcasting_einsum(values(1, 2, 3)), wrt=["q"])
    second = runner(onnx_ops.gradient(first, "q_grad", ["y_grad"]))
    found = second({"x": x, "y_grad": cotangent, "q_grad_grad": direction})["y_grad_grad"]
    np.testing.assert_allclose(found, direction[0] @ x.mean(0).T, atol=1e-5)


def test_a_disputed_size_inside_a_branch():
    entry = row("MaxPool", IMAGE, **DROPS_A_WINDOW)
    model = with_readers_of_its_size(entry.model())
    branch = helper.make_graph(list(model.graph.node), "then", [], list(model.graph.output))
    other = onnx.parser.parse_graph("else () => (float s) { s = ReduceSum<keepdims=0>(x0) }")
    del model.graph.node[:]
    model.graph.node.append(
        helper.make_node("If", ["c"], ["w"], then_branch=branch, else_branch=other)
    )
    model.graph.input.append(helper.make_tensor_value_info("c", onnx.TensorProto.BOOL, []))
    model.graph.output[0].name = "w"
    feeds, one = entry.feeds() | {"c": np.array(True)}, np.ones((), np.float32)
    found = runner(onnx_ops.gradient(model, "w", ["x0"]))(feeds | {"w_grad": one})
    assert_right(unoptimised(model), feeds, "w", one, {"x0": found["x0_grad"]}, most=16)


@pytest.mark.parametrize("given", [sized, fixed])
@pytest.mark.parametrize("scales", [(0.6, 0.6), (1.7, 0.45), (1.05, 0.5), (1.05, 1.1), (2, 1.5)])
def test_a_nearest_resize_10_rounds_by_the_direction_of_each_axis(scales, given):
    entry = row("Resize", values(1, 1, 7, 9), given(np.float32([1, 1, *scales])), opset=10)
    truth, feeds = unoptimised(entry.model()), entry.feeds()
    y = truth(feeds)["y0"]
    found = runner(onnx_ops.gradient(entry.model(), "y0", ["x0"]))(
        feeds | {"y0_grad": cotangent_for(y)}
    )
    np.testing.assert_array_equal(found["y0"], y)
    assert_right(truth, feeds, "y0", cotangent_for(y), {"x0": found["x0_grad"]}, most=16)
