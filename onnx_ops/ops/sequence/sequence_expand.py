"""sequence_expand and its gradient."""

from collections.abc import Iterator

import numpy as np

from onnx_ops.errors import InputError
from onnx_ops.graph import Tensor, as_tensor, cond, fails_if, full, loop, op, vector
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.graph.shapes.symbols import Symbol
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.framework.sampling import Draw
from onnx_ops.ops.ragged import ragged, ragged_numpy

# A round of the gradient's loop costs about as much as summing this many rows.
_ROWS_PER_ROUND = 500
_ONE_ROW_EACH = "without x_offsets, x must have one row for each sequence of ref_offsets"


@operator(
    inputs={
        "x": "number[N,D,...]",
        "x_offsets": "optional int64[B+1]",
        "ref_offsets": "int64[B+1]",
    },
    outputs={"out": "number[M,D,...]", "out_offsets": "int64[K+1] if x_offsets"},
)
def sequence_expand(x: Array, x_offsets: Array | None, ref_offsets: Array) -> tuple[Array, Array]:
    """Repeat sequence b of `x`, whole, `ref_offsets[b+1] - ref_offsets[b]` times.

    `out_offsets` has one sequence for each copy. Without `x_offsets`, each row is a sequence.
    """
    if x_offsets is not None:
        ragged_numpy.checked_offsets(x_offsets, len(x), "x_offsets")
    elif len(x) != len(ref_offsets) - 1:
        raise InputError(_ONE_ROW_EACH)
    sources, out_offsets = _numpy_sources(x_offsets, ref_offsets)
    return x[sources], out_offsets


@sequence_expand.gradient
def sequence_expand_grad(out_grad: Array, x_offsets: Array | None, ref_offsets: Array) -> Array:
    """The sum of `out_grad` over each sequence's copies, and zero for a sequence without any."""
    rows = len(ref_offsets) - 1 if x_offsets is None else x_offsets[-1]
    x_grad = np.zeros((rows, *out_grad.shape[1:]), out_grad.dtype)
    np.add.at(x_grad, _numpy_sources(x_offsets, ref_offsets)[0], out_grad)
    return x_grad


def _numpy_sources(x_offsets: Array | None, ref_offsets: Array) -> tuple[Array, Array]:
    """The row of `x` behind each output row, and the output's offsets."""
    ref_offsets = ragged_numpy.checked_offsets(ref_offsets, name="ref_offsets")
    x_offsets = np.arange(len(ref_offsets)) if x_offsets is None else x_offsets
    copied = ragged_numpy.sequence_ids(ref_offsets)
    lengths = np.diff(x_offsets)[copied]
    out_offsets = ragged_numpy.offsets_of(lengths)
    return np.repeat(x_offsets[copied], lengths) + ragged_numpy.positions(out_offsets), out_offsets


@sequence_expand.graph
def _graph(x: Tensor, x_offsets: Tensor | None, ref_offsets: Tensor) -> tuple[Tensor, ...]:
    if x_offsets is None:
        return (x[ragged.sequence_ids(ref_offsets)],)
    out_offsets = ragged.offsets_of(ragged.repeat(ragged.lengths_of(x_offsets), ref_offsets))
    return x[ragged.ranges(ragged.repeat(x_offsets[:-1], ref_offsets), out_offsets)], out_offsets


@sequence_expand_grad.graph
def _grad_graph(out_grad: Tensor, x_offsets: Tensor | None, ref_offsets: Tensor) -> Tensor:
    if x_offsets is None:
        return ragged.segment_sum(out_grad, ref_offsets)
    lengths, copies = ragged.lengths_of(x_offsets), ragged.lengths_of(ref_offsets)
    # Copy k of sequence b starts at the row `starts[b] + k * lengths[b]` of the output.
    starts = ragged.offsets_of(lengths * copies)[:-1]

    def by_segment() -> Tensor:
        groups = ragged.offsets_of(ragged.repeat(copies, x_offsets))
        first, stride = ragged.ranges(starts, x_offsets), ragged.repeat(lengths, x_offsets)
        steps = ragged.positions(groups) * ragged.repeat(stride, groups)
        return ragged.gather_sum(out_grad, ragged.repeat(first, groups) + steps, groups)

    (x_grad,) = cond(
        ragged.longest(copies) * _ROWS_PER_ROUND < out_grad.size(0),
        lambda: _sum_by_rounds(out_grad, x_offsets, starts, copies),
        by_segment,
    )
    return assume_shape(x_grad, (Symbol(), *out_grad.shape[1:]))


def _sum_by_rounds(out_grad: Tensor, offsets: Tensor, starts: Tensor, copies: Tensor) -> Tensor:
    """Add copy k of every sequence at once, from the highest k down.

    With the most copied sequences first, each round works on a prefix, so no row is padded.
    """
    copies, order = op.TopK.all(copies, vector(copies.size(0)))
    lengths, rounds = ragged.pick(ragged.lengths_of(offsets), order), copies[0]
    sorted_offsets = ragged.offsets_of(lengths)
    first = ragged.ranges(ragged.pick(starts, order), sorted_offsets)
    stride = ragged.repeat(lengths, sorted_offsets)
    # The number of rows that join in each round, and last of those that have no copy.
    joining = op.ScatterElements(
        full([rounds + 1], 0, np.int64), rounds - copies, lengths, reduction="add"
    )
    row_shape = op.Shape(out_grad, start=1)

    def grown(total: Tensor, number: Tensor) -> Tensor:
        zeros = full(vector(joining[number], row_shape), 0, total.dtype)
        return op.Concat(total, zeros, axis=0)

    def add_copy(number: Tensor, total: Tensor) -> Tensor:
        count = total.size(0)
        rows = out_grad[first[:count] + stride[:count] * (rounds - 1 - number)]
        return grown(total + rows, number + 1)

    (total,) = loop(add_copy, rounds, [grown(out_grad[:0], as_tensor(0))])
    places = op.ScatterElements(order, order, sorted_offsets[:-1])
    return total[ragged.ranges(places, offsets)]


@sequence_expand.guards
@sequence_expand_grad.guards
def _check_offsets(
    x_offsets: Tensor | None, ref_offsets: Tensor, **given: Tensor
) -> dict[str, Tensor]:
    checked = {"ref_offsets": ragged.checked_offsets(ref_offsets, name="ref_offsets")}
    if x_offsets is not None:
        rows = given["x"].size(0) if "x" in given else None
        checked["x_offsets"] = ragged.checked_offsets(x_offsets, rows, "x_offsets")
    return checked


@sequence_expand.guards
def _check_rows(x: Tensor, x_offsets: Tensor | None, ref_offsets: Tensor) -> Iterator[Tensor]:
    if x_offsets is None:
        yield fails_if(~op.Equal(x.size(0), ref_offsets.size(0) - 1), _ONE_ROW_EACH)


@sequence_expand_grad.guards
def _check_grad_rows(
    out_grad: Tensor, x_offsets: Tensor | None, ref_offsets: Tensor
) -> Iterator[Tensor]:
    copies = ragged.lengths_of(ref_offsets)
    rows = (copies if x_offsets is None else copies * ragged.lengths_of(x_offsets)).sum()
    yield fails_if(
        ~op.Equal(rows, out_grad.size(0)), "out_grad must have the row count that the offsets give"
    )


@sequence_expand.sampler
def _sample(draw: Draw) -> dict[str, Array]:
    batch = draw.sizes["B"]
    draw.sizes["N"] = batch + draw.sizes["N"] * ("x_offsets" in draw.present)
    return {
        "x_offsets": draw.offsets(batch, draw.sizes["N"]),
        "ref_offsets": draw.offsets(batch, 2 * batch),
    }
