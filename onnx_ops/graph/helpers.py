"""Short combinations of standard nodes that operators and gradient rules share."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.nodes import Node, Size, Tensor, as_tensor
from onnx_ops.graph.shapes.symbols import Shape, Symbol

_SUM_OVER_RANKS = "onnx_ops/sum_over_ranks"


def full(shape: Tensor | Iterable[Size], value: float, dtype: DTypeLike) -> Tensor:
    sizes = shape if isinstance(shape, Tensor) else vector(*shape)
    return op.ConstantOfShape(sizes, value=np.array([value], dtype))


def zeros_like(x: Tensor) -> Tensor:
    return full(op.Shape(x), 0, x.dtype)


def reshape_like(x: Tensor, like: Tensor) -> Tensor:
    return op.Reshape(x, op.Shape(like), allowzero=1)


def arange(count: Size) -> Tensor:
    return op.Range(as_tensor(0), count, 1)


def reversed_sequences(x: Tensor, lengths: Tensor, time_axis: int, batch_axis: int) -> Tensor:
    """ReverseSequence. Older runtimes leave a row of length 0 unwritten, so it gets length 1."""
    lengths = op.Max(lengths, op.Min(as_tensor(x.size(time_axis)), 1))
    return op.ReverseSequence(x, lengths, time_axis=time_axis, batch_axis=batch_axis)


def count_of(sizes: Iterable[Size]) -> Size:
    """The product of `sizes`: an `int` if they all are."""
    static = 1
    dynamic: Tensor | None = None
    for size in sizes:
        if isinstance(size, int):
            static *= size
        else:
            dynamic = size if dynamic is None else dynamic * size
    if dynamic is None:
        return static
    return dynamic if static == 1 else dynamic * static


def as_float(size: Size, like: Tensor) -> Tensor | float:
    """A size, ready for arithmetic with `like`."""
    return float(size) if isinstance(size, int) else size.astype(like.dtype)


def sum_maybe_empty(x: Tensor, axis: int | None = None) -> Tensor:
    """`x.sum(axis)`, in the form that CUDA also runs where there is nothing to add up."""
    shape = x.facts.shape
    summed = shape if shape is None or axis is None else (shape[axis],)
    if summed is not None and all(isinstance(size, int) and size for size in summed):
        return x.sum(axis)
    kept = x.sum(axis, keepdims=True)
    return kept.reshape() if axis is None else kept.squeeze(axis)


def checked_shape(given: Tensor, shape: Shape | None, sizes: Tensor, message: str) -> Tensor:
    """`given`, known to have `shape`. A run in which its sizes are not `sizes` stops."""
    zero = fails_if(~op.Equal(op.Shape(given), sizes), message)
    return assume_shape(op.Reshape(given, sizes + zero, allowzero=1), shape)


def input_like(
    name: str,
    like: Tensor,
    dtype: DTypeLike | None = None,
    axes: Sequence[int] | None = None,
    *,
    complaint: str = "does not fit the output's shape",
) -> tuple[Tensor, Tensor]:
    """A graph input with the sizes of `like`, or of its `axes`, and its value once that is checked.

    Unchecked, a wrong shape would broadcast in silence.
    """
    shape = like.facts.shape if axes is None else tuple(like.shape[axis] for axis in axes)
    # Its own symbols: until it is checked, nothing proves that it has those sizes.
    dims = shape and tuple(dim if isinstance(dim, int) else Symbol(dim.label) for dim in shape)
    kind = like.facts.dtype if dtype is None else np.dtype(dtype)
    given = Tensor(replace(like.facts, dtype=kind, shape=dims, known=None), name=name)
    if like.facts.container is not None or (shape is not None and dims == shape):
        return given, given
    sizes = op.Shape(like) if axes is None else vector(*map(like.size, axes))
    return given, checked_shape(given, shape, sizes, f"{name} {complaint}")


def assume_shape(x: Tensor, shape: Shape | None) -> Tensor:
    """`x`, with a shape that the caller knows it to have. Costs no node in the exported file."""
    result = op.Identity(x)
    if shape is not None:
        result.facts = replace(result.facts, shape=shape)
    return result


def sum_over_ranks(x: Size) -> Tensor:
    """`x`. In a loss function of a Trainer with `comm`, the sum of `x` over the ranks' shards.

    It has the gradient of that sum, and costs no node in an exported file.
    """
    result = op.Identity(as_tensor(x))
    assert result.node is not None
    result.node.name = _SUM_OVER_RANKS
    return result


def is_sum_over_ranks(node: Node) -> bool:
    return (node.op_type, node.name) == ("Identity", _SUM_OVER_RANKS)


def fails_if(violations: Tensor, message: str) -> Tensor:
    """An int64 scalar 0, whose computation stops the run if any of `violations` is true.

    ONNX has no assertion, but onnxruntime names the node when a Reshape fails.
    """
    one_element = sum_maybe_empty(violations.astype(np.int64)) + [1]  # noqa: RUF005
    zero = op.Reshape(as_tensor([0]), one_element)
    assert zero.node is not None
    zero.node.name = message
    return zero.sum()


def guarded(x: Tensor, violations: Tensor, message: str) -> Tensor:
    """`x`, computed only if none of `violations` is true. It is copied, so guard small tensors."""
    return x + fails_if(violations, message).astype(x.dtype)
