"""Forms that only large layers get, and that the small rows of tests/rules never reach."""

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import graph, runtime
from onnx_ops.graph import op

torch = pytest.importorskip("torch")


def conv(pads):
    return (
        lambda x, w: op.Conv(x, w, pads=[pads] * 4),
        lambda x, w: torch.nn.functional.conv2d(x, w, padding=pads),
    )


def affine(x, w, b):
    return x @ w + b


CASES = {
    "widening": (affine, affine, [(2, 5, 256), (256, 768), (768,)]),
    "narrowing": (affine, affine, [(2, 5, 768), (768, 256), (256,)]),
    "thin batches": (lambda a, b: a @ b, torch.matmul, [(2, 90, 100), (2, 100, 8)]),
    "wide pointwise": (*conv(0), [(2, 300, 6, 5), (400, 300, 1, 1)]),
    "large kernel that is fed": (*conv(1), [(2, 256, 5, 7), (256, 256, 3, 3)]),
    "many taps": (*conv(2), [(2, 8, 12, 13), (3, 8, 10, 10)]),
}


@pytest.mark.parametrize(("ours", "theirs", "shapes"), CASES.values(), ids=CASES)
def test_gradients_match_autograd(ours, theirs, shapes):
    rng = np.random.default_rng(0)
    feeds = {f"x{i}": rng.standard_normal(shape, np.float32) for i, shape in enumerate(shapes)}
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in feeds.values()]
    y = theirs(*leaves)
    cotangent = rng.standard_normal(y.shape, np.float32)
    expected = torch.autograd.grad(y, leaves, torch.tensor(cotangent, dtype=torch.float64))

    declared = [["batch", *shapes[0][1:]], *shapes[1:]]
    inputs = [graph.input(name, np.float32, s) for name, s in zip(feeds, declared, strict=True)]
    model = onnx_ops.gradient(graph.build(inputs, {"y": ours(*inputs)}), wrt=list(feeds))
    found = onnx_ops.session(model).run(None, feeds | {"y_grad": cotangent})[1:]
    for g, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(g, wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())


def test_a_session_holds_no_zeros_for_an_embeddings_gradient(tmp_path):
    table = graph.weight("table", np.ones((600, 40), np.float32))
    ids = graph.input("ids", np.int64, ["batch"])
    model = onnx_ops.gradient(graph.build([ids], {"y": op.Gather(table, ids)}))
    options = runtime.session_options(threads=1)
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    session = onnx_ops.session(model, options=options)
    stored = onnx.load(options.optimized_model_filepath).graph.initializer
    assert [x.name for x in stored if np.prod(x.dims) > 1000] == ["table"]
    feeds = {"ids": np.array([3, -1, 3]), "y_grad": np.ones((3, 40), np.float32)}
    expected = np.zeros((600, 40), np.float32)
    expected[3], expected[-1] = 2, 1
    np.testing.assert_array_equal(session.run(["table_grad"], feeds)[0], expected)
