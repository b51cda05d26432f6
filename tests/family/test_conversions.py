import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from onnx_ops import InputError, ops
from onnx_ops.graph import op
from tests.family.running import run

# Three documents of 2, 0 and 1 sentences, which have 3, 1 and 2 words.
LENGTHS, LOD = [[2, 0, 1], [3, 1, 2]], [[0, 2, 2, 3], [0, 3, 4, 6]]


def conversions(outer, inner):
    lod = ops.lengths_to_lod([outer, inner])
    levels = [ops.lod_to_offsets(lod, level, in_rows=rows) for rows in (0, 1) for level in (0, -1)]
    return [*lod, *ops.lod_to_lengths(lod), *levels]


@pytest.mark.parametrize("call", [conversions, lambda *levels: run(conversions, *levels)])
def test_lod_conversions_on_arrays_and_in_a_graph(call):
    expected = [*LOD, *LENGTHS, *LOD, [0, 4, 4, 6], LOD[1]]
    assert [level.tolist() for level in call(*LENGTHS)] == expected
    with pytest.raises(Exception, match="level 0 of the LoD must end at"):
        call([2, 2], [3, 1, 2])
    with pytest.raises(Exception, match="negative"):
        call([2], [3, -1])


def test_ref_level_chooses_how_often_sequence_expand_repeats():
    x = np.array([[1.0], [2], [3]])
    for level, expected in enumerate([[1, 1, 3], [1, 1, 1, 2, 3, 3]]):
        inputs = {"x": x, "ref_offsets": ops.lod_to_offsets(LOD, level)}
        assert ops.sequence_expand.reference(inputs)["out"].ravel().tolist() == expected
    with pytest.raises(InputError, match="2 levels"):
        ops.lod_to_offsets(LOD, 2)


def noise(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def by_onnx_gru(x, w, r, b):
    return run(lambda *v: op.GRU(v[0][:, None], *v[1:], hidden_size=4)[:, 0, 0], x, w, r, b)


def by_our_gru(x, weight, bias, projection, origin_mode):
    inputs = {"input": x @ projection, "offsets": [0, len(x)], "weight": weight, "bias": bias}
    return ops.gru.reference(inputs, origin_mode=origin_mode)["hidden"]


@pytest.mark.parametrize("origin_mode", [False, True])
def test_converted_gru_weights_compute_the_same(origin_mode):
    x, *ours = noise((6, 5), (4, 12), (1, 12), (5, 12))
    theirs = ops.gru_weights_to_onnx(*ours, origin_mode=origin_mode)
    assert_allclose(by_onnx_gru(x, *theirs), by_our_gru(x, *ours, origin_mode), atol=1e-5)
    back = ops.gru_weights_from_onnx(*theirs, origin_mode=origin_mode)
    for found, expected in zip(back, ours, strict=True):
        assert_array_equal(found, expected, strict=True)

    theirs = noise((1, 12, 5), (1, 12, 4), (1, 24))
    ours = ops.gru_weights_from_onnx(*theirs, origin_mode=origin_mode)
    assert_allclose(by_our_gru(x, *ours, origin_mode), by_onnx_gru(x, *theirs), atol=1e-5)


def test_without_a_projection_the_onnx_gru_takes_our_input():
    x, weight = noise((6, 12), (4, 12))
    expected = ops.gru.reference({"input": x, "offsets": [0, 6], "weight": weight})["hidden"]
    assert_allclose(by_onnx_gru(x, *ops.gru_weights_to_onnx(weight)), expected, atol=1e-5)


def test_two_directions_at_once_are_refused():
    with pytest.raises(InputError, match=r"R must have the shape \[1, 12, 4\]"):
        ops.gru_weights_from_onnx(*noise((2, 12, 5), (2, 12, 4)))
