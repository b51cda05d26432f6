"""What Paddle's vectors leave out: its defects, empty and skewed batches, and bad input."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from onnx_ops import GraphError, InputError, export_op, ops
from tests.family.running import assert_same, reference, run_operator

pytestmark = pytest.mark.usefixtures("both_paths")

POOL_TYPES = ["average", "sum", "sqrt", "max", "first", "last"]
VARIANTS = [
    *(("sequence_pool", {"pool_type": name, "pad_value": 0.1}) for name in POOL_TYPES),
    *(("sequence_conv", {"context_start": start}) for start in (None, -5, 2)),
    ("sequence_pad", {"pad_value": 0.1}),
    ("sequence_softmax", {}),
    ("sequence_reverse", {}),
    ("sequence_expand_as", {}),
    ("gru", {}),
    ("gru", {"is_reverse": True, "origin_mode": True}),
]
# The last is large enough for the kernels that reduce whole rows.
LENGTHS = [[], [0], [0, 0, 0], [0, 0, 1, 0], [1, 2, 0], [3, 0, 1] * 6 + [1100, 0, 2]]


def ragged_inputs(name, lengths, width=16):
    rng = np.random.default_rng(0)
    offsets, rows, batch = ops.lengths_to_offsets(lengths), sum(lengths), len(lengths)
    shapes = {
        "sequence_softmax": {"x": (rows,)},
        "sequence_expand_as": {"x": (batch, width)},
        "sequence_conv": {"x": (rows, width), "filter": (3 * width, 2)},
        "gru": {"input": (rows, 6), "weight": (2, 6), "bias": (1, 6), "h0": (batch, 2)},
    }.get(name, {"x": (rows, width)})
    values = {key: rng.normal(size=shape).round(1) for key, shape in shapes.items()}  # with ties
    return values | {"ref_offsets" if name == "sequence_expand_as" else "offsets": offsets}


def with_cotangent(name, inputs, attrs):
    main, result = next(iter(reference(name, inputs, **attrs).items()))
    return inputs | {f"{main}_grad": np.random.default_rng(1).normal(size=result.shape)}


@pytest.mark.parametrize(("name", "attrs"), VARIANTS, ids=str)
def test_one_file_serves_empty_and_skewed_batches(name, attrs):
    for lengths in LENGTHS:
        inputs = with_cotangent(name, ragged_inputs(name, lengths), attrs)
        assert_same(run_operator(name, inputs, **attrs), reference(name, inputs, **attrs))


@pytest.mark.parametrize(("name", "attrs"), dict(VARIANTS).items(), ids=str)
def test_bad_offsets_are_named(name, attrs):
    inputs = with_cotangent(name, ragged_inputs(name, [1, 2, 1]), attrs)
    key = next(key for key in inputs if key.endswith("offsets"))
    faults = {"start at 0": [1, 1, 3, 4], "never fall": [0, 3, 1, 4], "row count": [0, 1, 3, 5]}
    if name == "sequence_expand_as":
        faults = {"never fall": faults["never fall"], "ref_offsets must have the shape": [0, 4]}
    for message, offsets in faults.items():
        with pytest.raises(Exception, match=message):
            run_operator(name, inputs | {key: offsets}, **attrs)
        with pytest.raises(InputError, match=message):
            reference(name, inputs | {key: offsets}, **attrs)


@pytest.mark.parametrize("name", ["sequence_pad", "sequence_reverse", "sequence_expand_as"])
def test_integers_pass_unchanged(name):
    inputs = ragged_inputs(name, [2, 0, 3])
    inputs["x"] = (inputs["x"] * 10).astype(np.int64) + 2**60
    assert_array_equal(
        run_operator(name, inputs)["out"], reference(name, inputs)["out"], strict=True
    )


def test_softmax_of_large_and_masked_values():
    x = np.array([100, 99, -np.inf, -1e4, -1e4], np.float32)
    out = run_operator("sequence_softmax", {"x": x, "offsets": [0, 3, 5]})["out"]
    assert_allclose(out, [0.7310586, 0.2689414, 0, 0.5, 0.5], rtol=1e-6)


@pytest.mark.parametrize("length", [3, 900])
def test_max_pooling_keeps_nan_and_infinities(length):
    x = np.zeros((3 * length, 16))
    x[length - 1, 0], x[length : 2 * length, 1], x[-2, 2] = np.nan, -np.inf, np.inf
    inputs = {"x": x, "offsets": np.arange(4) * length, "out_grad": np.ones((3, 16))}
    found = run_operator("sequence_pool", inputs, pool_type="max")
    assert_array_equal(found["out"][:, :3], np.diag([np.nan, -np.inf, np.inf]))
    assert_same(found, reference("sequence_pool", inputs, pool_type="max"))


def test_an_infinite_cotangent_reaches_only_the_maximum():
    inputs = {"x": [[1.0], [3], [2]], "offsets": [0, 3], "out_grad": [[np.inf]]}
    found = run_operator("sequence_pool", inputs, pool_type="max")
    assert found["x_grad"].tolist() == [[0], [np.inf], [0]]


def test_conv_filter_gradient_ignores_sequences_that_the_window_skips():
    inputs = {"x": np.ones((4, 1)), "offsets": [0, 1, 4], "filter": np.ones((1, 1))}
    inputs["out_grad"] = np.array([[1.0], [10], [100], [1000]])
    found = run_operator("sequence_conv", inputs, context_length=1, context_start=2)
    assert found["filter_grad"].tolist() == [[10]]


def test_gru_keeps_a_diverging_sequence_from_the_others():
    inputs = with_cotangent("gru", ragged_inputs("gru", [1, 30, 2]), {})
    expected = reference("gru", inputs)
    inputs["input"][1:31] = np.nan
    found = run_operator("gru", inputs)
    for name in ("hidden", "input_grad", "h0_grad"):
        assert_allclose(found[name][[0, -1]], expected[name][[0, -1]])


def test_ctc_align_keeps_a_leading_minus_one():
    found = run_operator("ctc_align", {"input": [[-1, -1, 0, 2, 2]], "lengths": [5]})
    assert found["out"].tolist() == [[-1, 2, 0, 0, 0]]


@pytest.mark.parametrize(("batch", "first", "second"), [(0, 2, 2), (2, 0, 3), (2, 3, 0), (2, 0, 0)])
def test_token_operators_on_empty_axes(batch, first, second):
    hyps, refs = np.ones((batch, first), int), np.ones((batch, second), int)
    lengths = np.full(batch, first)
    inputs = {"hyps": hyps, "hyp_lengths": lengths, "refs": refs}
    distances = run_operator("edit_distance", inputs | {"ref_lengths": np.full(batch, second)})
    assert_array_equal(distances["out"], np.full((batch, 1), abs(first - second), "f"), strict=True)
    for name, given in [("ctc_align", {"input": hyps}), ("sequence_mask", {})]:
        given["lengths"] = lengths
        assert_same(run_operator(name, given), reference(name, given))


ROWS = {"x": np.ones((3, 2)), "offsets": [0, 3]}
TOKENS = {"hyps": [[1]], "hyp_lengths": [1], "refs": [[1]], "ref_lengths": [1]}


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "message"),
    [
        ("sequence_pad", ROWS, {"padded_length": 2}, "too long for padded_length"),
        ("sequence_softmax", ROWS, {}, r"\[N\] or \[N,1\]"),
        ("sequence_conv", ROWS | {"filter": np.ones((4, 1))}, {}, "filter must have"),
        ("sequence_mask", {"lengths": [[1, -1]]}, {}, "negative"),
        ("ctc_align", {"input": [[1]], "lengths": [2]}, {}, "too long"),
        ("edit_distance", TOKENS | {"hyp_lengths": [2]}, {}, "hyp_lengths must not be too long"),
        ("edit_distance", TOKENS | {"ref_lengths": [0]}, {"normalized": True}, "empty reference"),
    ],
)
def test_bad_values_are_named_by_the_exported_file(name, inputs, attrs, message):
    export_op(name, inputs, **attrs)
    with pytest.raises(Exception, match=message):
        run_operator(name, inputs, **attrs)


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "message"),
    [
        ("sequence_pad", None, {"padded_length": -2}, "padded_length"),
        ("sequence_pad", ROWS | {"x": np.ones(3)}, {}, "rank"),
        ("sequence_softmax", ROWS | {"x": np.ones((3, 1, 1))}, {}, "shape"),
        ("sequence_conv", None, {"context_length": 0}, "context_length"),
        ("sequence_mask", None, {"maxlen": 0}, "maxlen"),
    ],
)
def test_bad_attributes_and_ranks_are_refused_at_once(name, inputs, attrs, message):
    with pytest.raises(GraphError, match=message):
        export_op(name, inputs, **attrs)
