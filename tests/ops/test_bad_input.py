"""Bad values stop an exported file with their cause, and bad arguments stop the export."""

import numpy as np
import pytest

from onnx_ops import GradientError, GraphError, InputError, OnnxOpsError, export_op, graph, ops
from tests.ops.helpers import run


def ones(*shape):
    return np.ones(shape, np.float32)


VALID = {
    "warpctc": {
        "logits": ones(5, 2, 4),
        "labels": [[1, 2], [3, 3]],
        "logits_lengths": [5, 4],
        "label_lengths": [2, 1],
    },
    "warpctc_ragged": {
        "logits": ones(6, 4),
        "logits_offsets": [0, 2, 6],
        "labels": [1, 2, 3],
        "label_offsets": [0, 1, 3],
    },
    "warpctc_ragged_grad": {
        "logits": ones(6, 4),
        "logits_offsets": [0, 2, 6],
        "warpctcgrad": ones(4, 2, 4),
        "loss_grad": ones(2, 1),
    },
    "gru_unit": {
        "input": ones(2, 9),
        "hidden_prev": ones(2, 3),
        "weight": ones(3, 9),
        "bias": ones(1, 9),
    },
    "sequence_unpad": {"x": ones(2, 3, 2), "lengths": [1, 3]},
    "sequence_unpad_grad": {"x": ones(2, 3, 2), "out_grad": ones(4, 2), "offsets": [0, 1, 4]},
    "sequence_expand": {"x": ones(3, 2), "x_offsets": [0, 1, 3], "ref_offsets": [0, 2, 3]},
    "sequence_expand_grad": {"out_grad": ones(3, 2), "ref_offsets": [0, 2, 3]},
}
NO_OFFSETS = np.zeros(0, np.int64)
FAULTS = [
    ("warpctc", {"labels": [[1, 4], [3, 3]]}, "label is out of range"),
    ("warpctc", {"labels": [[-1, 2], [3, 3]]}, "label is out of range"),
    ("warpctc", {"labels": [[1, 0], [3, 3]]}, "label is equal to blank"),
    ("warpctc", {"logits_lengths": [6, 4]}, "logits_lengths must not be too long"),
    ("warpctc", {"logits_lengths": [5, -1]}, "logits_lengths must not be negative"),
    ("warpctc", {"label_lengths": [3, 1]}, "label_lengths must not be too long"),
    ("warpctc", {"label_lengths": [-2, 1]}, "label_lengths must not be negative"),
    ("warpctc", {"label_lengths": [1]}, r"label_lengths must have the shape \[B\]"),
    ("warpctc", {"labels": [[1, 2]] * 3}, "labels must have the shape .* axis 1 of logits"),
    ("warpctc", {"logits": ones(5, 2, 0), "label_lengths": [0, 0]}, "blank must be a class"),
    ("warpctc_ragged", {"labels": [1, 2, 9]}, "label is out of range"),
    ("warpctc_ragged", {"labels": [0, 2, 3]}, "label is equal to blank"),
    ("warpctc_ragged", {"logits_offsets": [0, 7, 6]}, "logits_offsets must never fall"),
    ("warpctc_ragged", {"logits_offsets": [0, 2, 5]}, "logits_offsets must end at the row count"),
    ("warpctc_ragged", {"label_offsets": [1, 1, 3]}, "label_offsets must start at 0"),
    ("warpctc_ragged", {"label_offsets": [0, 3]}, "label_offsets must have the shape"),
    ("warpctc_ragged_grad", {"warpctcgrad": ones(3, 2, 4)}, "as many frames as the longest"),
    ("warpctc_ragged_grad", {"loss_grad": ones(1, 1)}, "must have the shape"),
    ("gru_unit", {"input": ones(2, 6)}, r"input must have the shape \[B,3\*D\]"),
    ("gru_unit", {"hidden_prev": ones(1, 3)}, "hidden_prev must have the shape"),
    ("gru_unit", {"weight": ones(9, 3)}, "weight must have the shape"),
    ("gru_unit", {"bias": ones(2, 9)}, "bias must have the shape"),
    ("sequence_unpad", {"lengths": [1, 4]}, "lengths must not be too long"),
    ("sequence_unpad", {"lengths": [-1, 3]}, "lengths must not be negative"),
    ("sequence_unpad", {"lengths": [1]}, "lengths must have the shape"),
    ("sequence_unpad_grad", {"offsets": [0, 0, 4]}, "too long for x"),
    ("sequence_unpad_grad", {"offsets": [0, 1, 3]}, "offsets must end at the row count"),
    ("sequence_unpad_grad", {"out_grad": ones(4, 1)}, "shape of the rows of x"),
    ("sequence_expand", {"x_offsets": [0, 1, 2]}, "x_offsets must end at the row count"),
    ("sequence_expand", {"ref_offsets": [0, 3, 2]}, "ref_offsets must never fall"),
    ("sequence_expand", {"ref_offsets": [0, 3]}, "ref_offsets must have the shape"),
    ("sequence_expand", {"x_offsets": None}, "one row for each sequence"),
    ("sequence_expand", {"x_offsets": NO_OFFSETS, "ref_offsets": NO_OFFSETS}, "start at 0"),
    ("sequence_expand_grad", {"out_grad": ones(4, 2)}, "row count that the offsets give"),
]


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("impl", ["graph", "python"])
@pytest.mark.parametrize(("name", "change", "cause"), FAULTS)
def test_a_bad_value_is_named(name, change, cause, impl):
    if impl == "python":
        pytest.importorskip("onnxruntime_extensions")
    inputs = {key: x for key, x in (VALID[name] | change).items() if x is not None}
    with pytest.raises(Exception, match=cause):
        run(name, inputs, impl=impl)
    assert run(name, VALID[name], impl=impl)


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "message"),
    [
        ("log_sofmax", None, {}, "Did you mean 'log_softmax'"),
        ("log_softmax", None, {"axes": 1}, "Did you mean 'axis'"),
        ("log_softmax", None, {"axis": 1.5}, "must be an integer"),
        ("log_softmax", None, {"impl": "numpy"}, "'graph' or 'python'"),
        ("log_softmax", {"x": ones(2, 2)}, {"axis": 2}, "axis 2 is out of range"),
        ("log_softmax", {"X": ones(2)}, {}, "Did you mean 'x'"),
        ("log_softmax", {"x": [1, 2]}, {}, "float32 or float64, not int64"),
        ("log_softmax", [ones(2)], {}, "must map input names"),
        ("gru_unit", None, {"activation": "gelu"}, "'identity' or 'sigmoid'"),
        ("gru_unit", VALID["gru_unit"] | {"bias": ones(9)}, {}, "bias must have the shape"),
        ("gru_unit", VALID["gru_unit"] | {"bias": np.ones((1, 9))}, {}, "but bias is float64"),
        ("warpctc", None, {"blank": -1}, "blank must be a class"),
        ("warpctc", {"logits": ones(5, 2, 4)}, {}, "'labels' is missing"),
        ("sequence_unpad", {"x": ones(2), "lengths": [1]}, {}, "but has rank 1"),
        ("sequence_unpad", {"x": ones(2, 2), "lengths": ones(2)}, {}, "must be int64"),
        ("sequence_expand", {"x": ones(2), "ref_offsets": [0, 1, 2]}, {}, "but has rank 1"),
    ],
)
def test_bad_arguments_are_refused(name, inputs, attrs, message):
    with pytest.raises(OnnxOpsError, match=message):
        export_op(name, inputs, **attrs)


def test_an_operator_without_a_gradient_says_so():
    with pytest.raises(GradientError, match="sequence_mask: it has no gradient"):
        export_op("sequence_mask", grad=True)


def test_static_sizes_are_checked_as_the_node_is_made():
    hidden = graph.input("hidden", np.float32, ["batch", 4])
    with pytest.raises(GraphError, match=r"gru_unit: input must have the shape \[B,3\*D\]"):
        ops.gru_unit(hidden, hidden, ones(4, 12))


def test_attributes_from_a_command_line():
    texts = {"activation": "ReLU", "origin_mode": "True"}
    assert ops.gru_unit.parse_attrs(texts) == {"activation": "relu", "origin_mode": True}
    assert ops.warpctc.parse_attrs({"blank": "3", "norm_by_times": "0"}) == {
        "blank": 3,
        "norm_by_times": False,
    }
    with pytest.raises(InputError, match="'blank' must be an integer, not 'last'"):
        ops.warpctc.parse_attrs({"blank": "last"})
