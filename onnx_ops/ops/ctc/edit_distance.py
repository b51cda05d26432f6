"""edit_distance."""

import numpy as np

from onnx_ops.errors import InputError
from onnx_ops.graph import Tensor, arange, full, guarded, loop, op
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.framework.sampling import Draw
from onnx_ops.ops.ragged import ragged, ragged_numpy

_EMPTY_REFERENCE = "a normalized distance is undefined for an empty reference"


@operator(
    inputs={
        "hyps": "int64[B,H]",
        "hyp_lengths": "int64[B]",
        "refs": "int64[B,R]",
        "ref_lengths": "int64[B]",
    },
    outputs={"out": "float32[B,1]"},
)
def edit_distance(
    hyps: Array, hyp_lengths: Array, refs: Array, ref_lengths: Array, *, normalized: bool = False
) -> Array:
    """The Levenshtein distance from each hypothesis to its reference, with unit costs.

    `normalized` divides by the reference's length, which must then not be 0.
    """
    ragged_numpy.checked_lengths(hyp_lengths, hyps.shape[1], "hyp_lengths")
    ragged_numpy.checked_lengths(ref_lengths, refs.shape[1], "ref_lengths")
    if normalized and not ref_lengths.all():
        raise InputError(_EMPTY_REFERENCE)
    out = np.zeros((len(hyps), 1))
    for b in range(len(hyps)):
        ref = refs[b, : ref_lengths[b]]
        row = columns = np.arange(len(ref) + 1)
        for token in hyps[b, : hyp_lengths[b]]:
            from_above = np.append(row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (ref != token)))
            row = np.minimum.accumulate(from_above - columns) + columns
        out[b] = row[-1] / len(ref) if normalized else row[-1]
    return out


@edit_distance.graph
def _graph(
    hyps: Tensor, hyp_lengths: Tensor, refs: Tensor, ref_lengths: Tensor, normalized: bool
) -> Tensor:
    """Fills the table by anti-diagonals, whose cells do not depend on each other.

    Row j of diagonal d holds the distance between j reference tokens and d - j hypothesis tokens.
    """
    batch, width = refs.size(0), ragged.longest(ref_lengths)
    reference, rows = refs[:, :width].swapaxes(0, 1), arange(width)
    # The spare row serves the cells outside the table, even if there is no token at all.
    hypothesis = op.Concat(hyps.swapaxes(0, 1), full([1, batch], 0, np.int64), axis=0)
    last_diagonal = hyp_lengths + ref_lengths

    def step(done: Tensor, older: Tensor, old: Tensor, found: Tensor) -> list[Tensor]:
        tokens = hypothesis[op.Clip(done - 1 - rows, 0, hyps.size(1))]
        replaced = older[:-1] + (~op.Equal(tokens, reference)).astype(np.float32)
        inner = op.Min(op.Min(old[:-1], old[1:]) + 1, replaced)
        new = op.Concat(old[:1] + 1, inner, axis=0)
        cells = op.GatherElements(new, ref_lengths[None])
        return [old, new, op.Where(op.Equal(last_diagonal, done + 1), cells, found)]

    outside, zero = full([width + 1, batch], np.inf, np.float32), full([1, batch], 0, np.float32)
    first = op.Concat(zero, outside[1:], axis=0)
    *_, found = loop(step, ragged.longest(last_diagonal), [outside, first, zero])
    return (found / ref_lengths.astype(np.float32) if normalized else found).reshape(batch, 1)


@edit_distance.guards
def _check(
    hyps: Tensor, hyp_lengths: Tensor, refs: Tensor, ref_lengths: Tensor, normalized: bool
) -> dict[str, Tensor]:
    ref_lengths = ragged.checked_lengths(ref_lengths, refs.size(1), "ref_lengths")
    if normalized:
        ref_lengths = guarded(ref_lengths, ref_lengths < 1, _EMPTY_REFERENCE)
    hyp_lengths = ragged.checked_lengths(hyp_lengths, hyps.size(1), "hyp_lengths")
    return {"hyp_lengths": hyp_lengths, "ref_lengths": ref_lengths}


@edit_distance.sampler
def _sample(draw: Draw) -> dict[str, Array]:
    batch, hyp, ref = (draw.sizes[name] for name in "BHR")
    return {
        "hyps": draw.rng.integers(0, 3, (batch, hyp)),
        "hyp_lengths": draw.rng.integers(0, hyp + 1, batch),
        "refs": draw.rng.integers(0, 3, (batch, ref)),
        "ref_lengths": draw.rng.integers(1, ref + 1, batch),
    }
