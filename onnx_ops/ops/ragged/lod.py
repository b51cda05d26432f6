"""Convert between lengths, offsets and Paddle's multi-level LoD, as arrays or as graph tensors.

A LoD is a list of offsets, outermost level first. Each level counts the sequences of the next
one, and the last level counts rows.
"""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from onnx_ops.errors import InputError
from onnx_ops.graph import Tensor, as_tensor
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.ragged import ragged, ragged_numpy


@overload
def lengths_to_offsets(lengths: Tensor) -> Tensor: ...
@overload
def lengths_to_offsets(lengths: ArrayLike) -> Array: ...
def lengths_to_offsets(lengths: Tensor | ArrayLike) -> Tensor | Array:
    """`[2, 0, 3]` gives `[0, 2, 2, 5]`."""
    if isinstance(lengths, Tensor):
        return ragged.offsets_of(ragged.checked_lengths(lengths))
    return ragged_numpy.offsets_of(ragged_numpy.checked_lengths(np.asarray(lengths)))


@overload
def offsets_to_lengths(offsets: Tensor) -> Tensor: ...
@overload
def offsets_to_lengths(offsets: ArrayLike) -> Array: ...
def offsets_to_lengths(offsets: Tensor | ArrayLike) -> Tensor | Array:
    """`[0, 2, 2, 5]` gives `[2, 0, 3]`."""
    if isinstance(offsets, Tensor):
        return ragged.lengths_of(ragged.checked_offsets(offsets))
    return np.diff(ragged_numpy.checked_offsets(np.asarray(offsets)))


def lengths_to_lod(lengths: Sequence[Tensor | ArrayLike]) -> list[Any]:
    """The LoD for Paddle's `recursive_sequence_lengths`."""
    return _checked([lengths_to_offsets(level) for level in lengths])


def lod_to_lengths(lod: Sequence[Tensor | ArrayLike]) -> list[Any]:
    """Paddle's `recursive_sequence_lengths` for a LoD."""
    return [offsets_to_lengths(level) for level in _checked(lod)]


def lod_to_offsets(
    lod: Sequence[Tensor | ArrayLike], ref_level: int = -1, *, in_rows: bool = False
) -> Any:
    """One level of a LoD. As `ref_offsets`, it does what `ref_level` does in Paddle.

    With `in_rows`, it counts rows instead of the next level's sequences, and so can serve as the
    offsets of the rows themselves.
    """
    if not -len(lod) <= ref_level < len(lod):
        raise InputError(f"ref_level is {ref_level}, but the LoD has {len(lod)} levels")
    offsets, *inner_levels = _checked(lod)[ref_level:]
    if in_rows:
        for inner in inner_levels:
            offsets = inner[offsets]
    return offsets


def _checked(lod: Sequence[Tensor | ArrayLike]) -> list[Any]:
    """The levels: all tensors if any is one, and otherwise all arrays."""
    in_graph = any(isinstance(level, Tensor) for level in lod)
    levels: list[Any] = []
    rows: Any = None  # of the level that is being checked: the sequences of the next one
    for index, level in reversed(list(enumerate(lod))):
        name = f"level {index} of the LoD"
        values = level if isinstance(level, Tensor) else np.asarray(level)
        if in_graph:
            levels.insert(0, ragged.checked_offsets(as_tensor(values), rows, name))
            rows = levels[0].size(0) - 1
        else:
            levels.insert(0, ragged_numpy.checked_offsets(np.asarray(values), rows, name))
            rows = len(levels[0]) - 1
    return levels
