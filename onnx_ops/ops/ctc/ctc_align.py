"""ctc_align."""

import itertools

import numpy as np

from onnx_ops.graph import Tensor, arange, full, op
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import operator
from onnx_ops.ops.framework.sampling import Draw
from onnx_ops.ops.ragged import ragged, ragged_numpy


@operator(
    inputs={"input": "int64[B,T]", "lengths": "int64[B]"},
    outputs={"out": "int64[B,T]", "out_lengths": "int64[B,1]"},
)
def ctc_align(
    input: Array,
    lengths: Array,
    *,
    blank: int = 0,
    merge_repeated: bool = True,
    padding_value: int = 0,
) -> tuple[Array, Array]:
    """Turn one class a frame into tokens: merge equal neighbours if asked, then drop blanks.

    Each row is filled up with `padding_value`.

    Differences from Paddle: a leading token -1 is kept.
    """
    out = np.full(input.shape, padding_value, np.int64)
    out_lengths = np.zeros((len(input), 1), np.int64)
    for b, length in enumerate(ragged_numpy.checked_lengths(lengths, input.shape[1])):
        classes = input[b, :length].tolist()
        if merge_repeated:
            classes = [token for token, _ in itertools.groupby(classes)]
        tokens = [token for token in classes if token != blank]
        out[b, : len(tokens)], out_lengths[b] = tokens, len(tokens)
    return out, out_lengths


@ctc_align.graph
def collapse(
    input: Tensor, lengths: Tensor, blank: int, merge_repeated: bool, padding_value: int
) -> tuple[Tensor, Tensor]:
    batch, frames = input.sizes()
    keep = (arange(frames) < lengths[:, None]) & ~op.Equal(input, blank)
    if merge_repeated:
        previous = op.Concat(full([batch, 1], blank, np.int64), input, axis=1)[:, :-1]
        keep &= ~op.Equal(input, previous)
    kept = keep.astype(np.int64)
    # Dropped frames all go to a spare first column.
    padding = full([batch, frames + 1], padding_value, np.int64)
    out = op.ScatterElements(padding, op.CumSum(kept, 1) * kept, input, axis=1)
    return out[:, 1:], kept.sum(1, keepdims=True)


@ctc_align.guards
def _check(input: Tensor, lengths: Tensor) -> dict[str, Tensor]:
    return {"lengths": ragged.checked_lengths(lengths, input.size(1))}


@ctc_align.sampler
def _sample(draw: Draw, blank: int) -> dict[str, Array]:
    batch, frames = draw.sizes["B"], draw.sizes["T"]
    return {
        "input": draw.rng.choice([blank, 1, 2], (batch, frames)),
        "lengths": draw.rng.integers(frames // 2, frames + 1, batch),
    }
