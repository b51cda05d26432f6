"""Nodes keep their order, and neither substituting nor differentiating changes a graph."""

from collections import Counter

import numpy as np
import pytest
from onnx.inliner import inline_local_functions

import onnx_ops
from onnx_ops import GraphError, graph
from onnx_ops.autodiff import gradients
from onnx_ops.graph import op
from onnx_ops.graph.nodes import ancestors, with_nested
from onnx_ops.graph.substitute import substitute, transform
from tests.training.models import noise, run

X = noise(0, 2, 3, 4)


def recurrence(x):
    return graph.scan(lambda s, row: [op.Tanh(s * row + row)], [x[0]], [x])[0]


FORWARD = {
    "Scan": recurrence,
    "Loop": lambda x: graph.loop(lambda _, s: [op.Tanh(s * x)], 3, [x])[0],
    "If": lambda x: graph.cond(x.max() > 0, lambda: [op.Tanh(x)], lambda: [x * x])[0],
    "LayerNormalization": lambda x: op.LayerNormalization(x, noise(1, 4)),
    "MaxPool": lambda x: op.MaxPool(x, kernel_shape=[2]),
    "Dropout": lambda x: op.Dropout(x, 0.5, True),
}


def forward(op_type):
    x = graph.input("x", np.float32, X.shape)
    y = FORWARD[op_type](x)
    return x, y * y * y


def record(y):
    """All that the nodes behind `y` consist of."""
    return [
        (dict(vars(node)), dict(node.attrs), [*node.inputs], [*node.outputs],
         [dict(vars(x)) for x in (*node.operands, *node.outputs)],
         [([*body.inputs], [*body.nodes], [*body.outputs]) for body in node.bodies])
        for node in with_nested(ancestors([y]))
    ]  # fmt: skip


def count(model, op_type):
    return Counter(node.op_type for node in inline_local_functions(model).graph.node)[op_type]


@pytest.mark.parametrize("op_type", FORWARD)
def test_differentiating_changes_no_forward_node(op_type):
    x, y = forward(op_type)
    nodes, file = record(y), graph.build([x], {"y": y})
    (first,), (again,) = gradients(y, [x]), gradients(y, [x])
    (second,) = gradients(first * first, [x])
    assert record(y) == nodes
    assert graph.build([x], {"y": y}) == file

    outputs = {"y": y, "first": first, "again": again, "second": second}
    results = run(graph.build([x], outputs), {"x": X})
    np.testing.assert_array_equal(results["first"], results["again"])
    if op_type == "Dropout":  # y is 8 x^3 where it is kept
        kept = results["y"] != 0
        np.testing.assert_allclose(results["first"], kept * 24 * X**2, rtol=1e-5)
        np.testing.assert_allclose(results["second"], kept * 4 * 24**2 * X**3, rtol=1e-5)
        return
    model, step = graph.build([x], {"y": y, "first": first}), 1e-3 * noise(2, *X.shape)
    up, down = (run(model, {"x": X + sign * step}) for sign in (1, -1))
    for name, change in {
        "first": up["y"] - down["y"],
        "second": up["first"] ** 2 - down["first"] ** 2,
    }.items():
        assert (results[name] * step).sum() == pytest.approx(change.sum() / 2, rel=1e-2)


@pytest.mark.parametrize(
    ("op_type", "backward"),
    [("Scan", 1), ("Loop", 1), ("LayerNormalization", 0), ("MaxPool", 0), ("Dropout", 0)],
)
def test_the_file_holds_one_forward_node(op_type, backward):
    x, y = forward(op_type)
    (first,), (doubled,) = gradients(y, [x]), gradients(2 * y, [x])
    assert count(graph.build([x], {"y": y, "g": first}), op_type) == 1 + backward
    assert count(graph.build([x], {"y": y, "g": first, "h": doubled}), op_type) <= 1 + 2 * backward
    assert count(onnx_ops.gradient(graph.build([x], {"y": y}), wrt="x"), op_type) == 1 + backward


@pytest.mark.parametrize("op_type", ["Scan", "Loop", "If", "LayerNormalization", "MaxPool"])
def test_substituting_leaves_the_original_and_may_change_sizes(op_type):
    x = graph.input("x", np.float32, ["a", "b", 4])
    other, y = graph.input("other", np.float32, [3, "c", 4]), FORWARD[op_type](x)
    (g,) = gradients(y * y, [x])
    nodes, original = record(g), graph.build([x], {"y": y, "g": g})
    new_y, new_g = substitute([y, g], {x: other})
    assert record(g) == nodes
    feeds = {"x": X, "other": noise(3, 3, 5, 4)}
    results = run(graph.build([x, other], {"y": y, "g": g, "y2": new_y, "g2": new_g}), feeds)
    for suffix, array in zip(("", "2"), feeds.values(), strict=True):
        for name, expected in run(original, {"x": array}).items():
            np.testing.assert_allclose(results[name + suffix], expected, atol=1e-5)


def test_substituting_shares_what_no_replacement_reaches():
    a, b, c = (graph.input(name, np.float32, [2]) for name in "abc")
    shared = op.Exp(a)
    same, changed = substitute([shared, shared * b], {b: c})
    assert same is shared
    assert changed.node.inputs == [shared, c]


def test_a_transform_keeps_names_and_leaves_the_original():
    x = graph.input("x", np.float32, X.shape)
    y = recurrence(x).named("state") * 2
    nodes = record(y)
    copy = transform([y], {}, lambda node: [node.input] if node.op_type == "Tanh" else None)
    assert record(y) == nodes
    assert copy(y).node.input.name == "state"
    expected = 2 * ((X[0] * X[0] + X[0]) * X[1] + X[1])
    np.testing.assert_allclose(run(graph.build([x], {"y": copy(y)}), {"x": X})["y"], expected, 1e-5)


@pytest.mark.parametrize("op_type", FORWARD)
def test_every_node_comes_after_those_that_it_reads(op_type):
    x, y = forward(op_type)
    (g,) = substitute(gradients(gradients(y, [x])[0], [x]), {x: x + 1})
    seen = {None}
    for node in ancestors([g]):
        assert {source.node for source in node.sources} <= seen
        seen.add(node)


def test_a_node_that_was_made_to_read_a_later_one_is_refused():
    x = graph.input("x", np.float32, [2])
    early, late = op.Exp(x), op.Neg(x)
    early.node.inputs[0] = late
    with pytest.raises(GraphError, match="made after it"):
        graph.build([x], {"y": early})
