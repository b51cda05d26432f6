"""Where the size that ONNX infers can differ from the one that onnxruntime's kernel makes.

onnxruntime trusts the inference: it folds Shape and Size, and shares buffers, by it. So we must not
believe such a size, and a file must hide the input sizes that it would be inferred from.
onnxruntime folds constants that we do not follow, so what we do not know counts as disputed.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_ops.graph.shapes import einsum
from onnx_ops.graph.shapes.symbols import Dim, Symbol, broadcast
from onnx_ops.graph.shapes.tensor_info import Array, TensorInfo

Attrs = Mapping[str, Any]
Inputs = Sequence[TensorInfo | None]
# An input's position, and one of its axes, or `None` for all of them.
Place = tuple[int, int | None]

# onnxruntime reads these ends of a Slice as "no end", in either direction.
_ENDLESS = (2**31 - 1, 2**63 - 1)


def disputed_axes(op_type: str, attrs: Attrs, inputs: Inputs) -> list[Place]:
    """The input axes from which a standard node's output size may be inferred wrongly."""
    find = _FINDERS.get(op_type)
    return [] if find is None else list(find(attrs, inputs))


def has_disputed_count(op_type: str, inputs: Inputs) -> bool:
    """Whether this is a Range of floats, whose `limit - start` the two round differently."""
    if op_type != "Range" or inputs[0] is None or inputs[0].dtype != np.float32:
        return False
    start, limit = _constant(inputs, 0), _constant(inputs, 1)
    if start is None or limit is None:
        return start is None or bool(start.any())
    return float((limit - start).sum()) != float(limit.sum()) - float(start.sum())


def disputed_ranks(op_type: str, inputs: Inputs, outputs: int) -> list[int]:
    """The inputs whose very rank must be hidden, as ONNX reads their unknown sizes as 0."""
    if op_type != "Attention" or inputs[2] is None:
        return []
    values, past = inputs[2].shape, _given(inputs, 4)
    if values is None or (past is not None and past.shape is None):
        return [0, 2]
    read = [values[2]] if len(values) == 3 else []
    if outputs > 3:
        read += [values[-2], past.shape[2] if past and past.shape else 0]
    return [] if all(isinstance(size, int) for size in read) else [0, 2]


def _given(inputs: Inputs, index: int) -> TensorInfo | None:
    facts = inputs[index] if index < len(inputs) else None
    return None if facts is None or facts.shape == (0,) else facts


def _constant(inputs: Inputs, index: int) -> Array | None:
    facts = _given(inputs, index)
    return None if facts is None else facts.constant


def _size(inputs: Inputs, axis: int) -> int | None:
    """A static size of the first input."""
    shape = None if inputs[0] is None else inputs[0].shape
    dim = shape[axis] if shape and -len(shape) <= axis < len(shape) else None
    return dim if isinstance(dim, int) else None


def _pool(attrs: Attrs, inputs: Inputs) -> Iterator[Place]:
    kernel, mode = attrs["kernel_shape"], attrs.get("auto_pad", "NOTSET")
    rank = len(kernel)
    strides, dilations = (attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (mode == "NOTSET" and attrs.get("pads")) or [0] * 2 * rank
    for axis, (taps, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=False)):
        span, size = (taps - 1) * dilation + 1, _size(inputs, 2 + axis)
        before, after = pads[axis], pads[rank + axis]
        if mode.startswith("SAME"):
            # onnxruntime pads as if there were no dilation, and by less than nothing if it must.
            disputed = span > taps or (attrs.get("ceil_mode") and stride > taps)
        elif not attrs.get("ceil_mode"):
            disputed = False
        elif size is None:
            disputed = after + stride > span
        else:  # onnxruntime drops a last window that starts behind the input
            room = size + before + after - span
            disputed = room < 0 or math.ceil(room / stride) * stride >= size + before
        if disputed:
            yield 0, 2 + axis


def _conv_transpose(attrs: Attrs, inputs: Inputs) -> Iterator[Place]:
    if wanted := attrs.get("output_shape"):
        # ONNX leaves out the axes from the first one that shrinks.
        for axis in range(-len(wanted), 0):
            if (size := _size(inputs, axis)) is None or size > wanted[axis]:
                yield 0, axis
    elif attrs.get("auto_pad", "NOTSET").startswith("SAME"):
        yield from ((0, 2 + i) for i, more in enumerate(attrs.get("output_padding") or []) if more)


def _resize(attrs: Attrs, inputs: Inputs) -> Iterator[Place]:
    axes = attrs.get("axes")
    if _given(inputs, 3) is not None:
        if attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            yield from ((0, axis) for axis in axes or [None])
    elif (scales := _constant(inputs, 2)) is None:
        yield from ((0, axis) for axis in axes or [None])
    else:  # onnxruntime multiplies in float32, and ONNX in float64
        for axis, scale in zip(axes or range(scales.size), scales.flat, strict=False):
            if (size := _size(inputs, axis)) is None:
                is_exact = scale * 16 % 1 == 0
            else:
                is_exact = np.floor(np.float32(size) * scale) == np.floor(size * float(scale))
            if not is_exact:
                yield 0, axis


def _slice(attrs: Attrs, inputs: Inputs) -> Iterator[Place]:
    steps, ends, axes = _constant(inputs, 4), _given(inputs, 2), _constant(inputs, 3)
    if _given(inputs, 4) is None or ends is None or (steps is not None and (steps > 0).all()):
        return
    if ends.known is None or any(end is None or end in _ENDLESS for end in ends.known.flat):
        if axes is None or steps is None or ends.known is None:
            yield 0, None
        else:
            for axis, end, step in zip(axes.flat, ends.known.flat, steps.flat, strict=False):
                if step < 0 and (end is None or end in _ENDLESS):
                    yield 0, int(axis)


def _einsum(attrs: Attrs, inputs: Inputs) -> Iterator[Place]:
    """ONNX takes a letter's first size, which may be a 1 that is broadcast."""
    shapes = [x.shape for x in inputs if x is not None and x.shape is not None]
    if len(shapes) < len(inputs):
        yield from ((index, None) for index in range(len(inputs)) if len(inputs) > 1)
        return
    for letter, places in einsum.sources_of_axes(attrs["equation"], shapes).items():
        dims = [shapes[operand][axis] for operand, axis in places]
        if all(_declared_equal(dim, dims[0]) for dim in dims):
            continue
        (size,) = broadcast([(dim,) for dim in dims])
        if letter in attrs["equation"]:
            yield from places[:1] if dims[0] != size else ()
        elif not isinstance(size, int) or size == 0:
            yield from places  # under an ellipsis it takes the largest number, even over a symbol


def _declared_equal(first: Dim, second: Dim) -> bool:
    """To onnxruntime two axes of one name are equal anyway, whatever we hide."""
    if isinstance(first, Symbol) and isinstance(second, Symbol) and first.label:
        return first.label == second.label
    return first == second


_FINDERS: dict[str, Callable[[Attrs, Inputs], Iterator[Place]]] = {
    "AveragePool": _pool,
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "LpPool": _pool,
    "MaxPool": _pool,
    "Resize": _resize,
    "Slice": _slice,
}


def without_sizes(inputs: Inputs, places: Sequence[Place]) -> dict[int, TensorInfo]:
    """What is left to know of the inputs that have `places`, by position, once those are hidden."""
    result = {}
    for index in dict.fromkeys(index for index, _ in places):
        facts = inputs[index]
        assert facts is not None
        shape = facts.shape and tuple(
            Symbol()
            if {(index, None), (index, axis), (index, axis - len(facts.shape))} & {*places}
            else dim
            for axis, dim in enumerate(facts.shape)
        )
        result[index] = TensorInfo(facts.dtype, shape)
    return result
