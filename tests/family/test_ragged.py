import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from onnx_ops import InputError
from onnx_ops.ops.ragged import ragged, ragged_numpy
from tests.family.running import compiled, run

LENGTHS = [[], [0], [0, 0], [1], [3, 3], [0, 2, 0, 0, 3, 1, 0], [1] * 40 + [300] + [2] * 9]


@pytest.fixture(params=LENGTHS, ids=lambda lengths: str(lengths[:7]))
def offsets(request):
    return ragged_numpy.offsets_of(np.array(request.param, np.int64))


def test_index_arithmetic(offsets):
    lengths = np.diff(offsets)
    assert_array_equal(run(ragged.lengths_of, offsets), lengths)
    assert_array_equal(run(ragged.offsets_of, lengths), offsets)
    assert run(ragged.longest, lengths) == lengths.max(initial=0)
    ids = [b for b, n in enumerate(lengths) for _ in range(n)]
    positions = [t for n in lengths for t in range(n)]
    assert run(ragged.sequence_ids, offsets).tolist() == ids
    assert run(ragged.positions, offsets).tolist() == positions
    assert ragged_numpy.sequence_ids(offsets).tolist() == ids
    assert ragged_numpy.positions(offsets).tolist() == positions


@pytest.mark.parametrize("row_shape", [(), (2, 3), (0,)])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_segment_sum(row_shape, dtype):
    segment_sum = compiled(ragged.segment_sum, np.zeros((0, *row_shape), dtype), [0])
    for lengths in LENGTHS:
        offsets = np.cumsum([0, *lengths])
        rows = np.random.default_rng(0).integers(-9, 9, (offsets[-1], *row_shape)).astype(dtype)
        expected = ragged_numpy.segment_sum(rows, offsets)
        assert_array_equal(segment_sum(rows, offsets), expected, strict=True)


def test_segment_sum_keeps_large_and_non_finite_values_to_their_sequence():
    rows = np.array([1e30, 1, 1e-3, 2e-3, np.nan, 1, np.inf, 1, 5], np.float32)[:, None]
    sums = run(ragged.segment_sum, rows, [0, 2, 4, 6, 8, 9])
    assert_allclose(sums[:, 0], [1e30, 3e-3, np.nan, np.inf, 5], rtol=1e-6)


def test_segment_sum_of_large_integers_is_exact():
    rows = np.array([[2**60], [1], [2]])
    assert run(ragged.segment_sum, rows, [0, 3]).tolist() == [[2**60 + 3]]


def test_pad_and_unpad(offsets):
    rows = np.random.default_rng(0).normal(size=(offsets[-1], 2))
    length = int(np.diff(offsets).max(initial=0)) + 1
    padded = run(lambda x, o: ragged.pad(x, o, length, 7), rows, offsets)
    assert_array_equal(padded, ragged_numpy.pad(rows, offsets, length, 7), strict=True)
    assert_array_equal(run(ragged.unpad, padded, offsets), rows, strict=True)
    assert_array_equal(ragged_numpy.unpad(padded, offsets), rows, strict=True)


@pytest.mark.parametrize(
    ("check", "values", "message"),
    [
        ("checked_offsets", [], "must start at 0"),
        ("checked_offsets", [1, 4], "must start at 0"),
        ("checked_offsets", [0, 3, 2, 4], "must never fall"),
        ("checked_offsets", [0, 3], "must end at the row count"),
        ("checked_lengths", [2, -1], "must not be negative"),
        ("checked_lengths", [2, 5], "too long"),
    ],
)
def test_guards_name_the_cause(check, values, message):
    values = np.array(values, np.int64)
    with pytest.raises(Exception, match=message):
        run(lambda x: getattr(ragged, check)(x, 4), values)
    with pytest.raises(InputError, match=message):
        getattr(ragged_numpy, check)(values, 4)


def test_guards_pass_valid_values(offsets):
    lengths = np.diff(offsets)
    assert_array_equal(run(lambda x: ragged.checked_offsets(x, int(offsets[-1])), offsets), offsets)
    assert_array_equal(run(lambda x: ragged.checked_lengths(x, 300), lengths), lengths)


@pytest.mark.parametrize(
    ("lengths", "dtype"),
    [
        ([700], np.float32),
        ([7] * 100, np.float64),
        ([0, 5, 1, 0] * 50 + [900, 0, 3, 250, 0], np.float32),
    ],
    ids=["single", "even", "skewed"],
)
def test_large_batches_are_reduced_exactly(lengths, dtype):
    """These are large enough for the kernels that work on whole rows."""
    rng = np.random.default_rng(0)
    offsets = ragged_numpy.offsets_of(np.array(lengths))
    rows = rng.integers(-99, 99, (offsets[-1], 4, 8)).astype(dtype)
    firsts = offsets[:-1][np.diff(offsets) > 0]
    rows[firsts[::3], 0, 0], rows[firsts[1::3], 0, 0] = np.inf, -np.inf
    maxima = [rows[span].max(0, initial=-np.inf) for span in ragged_numpy.spans(offsets)]
    assert_array_equal(run(ragged.segment_max, rows, offsets), maxima)
    rows[firsts[::2], 0, 1] = np.nan
    sums = ragged_numpy.segment_sum(rows, offsets)
    assert_array_equal(run(ragged.segment_sum, rows, offsets), sums, strict=True)
    index = rng.permutation(len(rows))
    assert_array_equal(run(ragged.gather_sum, rows[index], np.argsort(index), offsets), sums)
