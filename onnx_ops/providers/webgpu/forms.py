"""Other spellings of the nodes that WebGPU lacks or gets wrong, in nodes that it runs."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from onnx_ops.graph import Node, Tensor, op, vector
from onnx_ops.graph.control import Results, as_list
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.graph.nodes import as_tensor, constant
from onnx_ops.graph.shapes.einsum import spelt_out
from onnx_ops.providers.webgpu.max_pool import max_pool

Form = Callable[[Node], Results | None]
_ON_DEVICE = (np.dtype(np.float32), np.dtype(np.float16))
_MOST_BUFFERS = 8


def device_form(node: Node) -> Sequence[Tensor] | None:
    """What takes the place of `node`'s outputs, or `None` if it stays as it is."""
    if node.domain or (form := _FORMS.get(node.op_type)) is None:
        return None
    return None if (results := form(node)) is None else as_list(results)


def _is_on_device(x: Tensor) -> bool:
    return x.facts.dtype is not None and x.dtype in _ON_DEVICE


def _size(node: Node) -> Tensor:
    """Size runs on the CPU, which fetches the whole tensor for it. Shape does not."""
    return op.ReduceProd(op.Shape(node.input), keepdims=0)


def _constant_of_shape(node: Node) -> Tensor | None:
    if not _is_on_device(node.output):
        return None
    value = constant(np.reshape(node.attr("value", 0), ()), node.output.dtype)
    return assume_shape(op.Expand(value, node.input), node.output.facts.shape)


def _not_empty(x: Tensor) -> Tensor:
    """ReduceMax refuses an empty tensor. This has a zero on each empty axis, which broadcasts."""
    if x.facts.shape is not None and all(isinstance(size, int) and size for size in x.shape):
        return x
    missing = op.Max(1 - op.Shape(x), 0)
    return op.Pad(x, op.Concat(missing * 0, missing, axis=0))


def _log_softmax(node: Node) -> Tensor | None:
    x, axis = node.input, node.attr("axis")
    if not _is_on_device(x):
        return None
    shifted = x - _not_empty(x).max(axis, keepdims=True)
    return shifted - op.Log(op.Exp(shifted).sum(axis, keepdims=True))


def _log(node: Node) -> Tensor | None:
    """A shader's logarithm of 0, of a negative number or of NaN may be any finite number."""
    if not _is_on_device(x := node.input):
        return None
    outside = op.Where(op.Equal(x, 0), constant(-np.inf, x.dtype), np.nan)
    return op.Where(x > 0, op.Log(x), outside)


def _log_sum_exp(node: Node) -> Tensor | None:
    """The kernel does not subtract the maximum, and so overflows from 89 on."""
    x, axes = node.input, node.optional(1)
    if not _is_on_device(x):
        return None
    kept, limit = node.attrs | {"keepdims": 1}, float(np.finfo(x.dtype).max)
    peak = op.Clip(op.ReduceMax(_not_empty(x), axes, **kept), -limit, limit)
    total = op.ReduceSum(op.Exp(x - peak), axes, **kept)
    logs = op.Where(op.Equal(total, 0), -np.inf, op.Log(total)) + peak
    return op.ReduceSum(logs, axes, **node.attrs)  # which only drops axes of length 1


def _pow(node: Node) -> Tensor | None:
    """The kernel fails on an exponent that it broadcasts along the last axis, but for a scalar."""
    x, power = node.operands
    if not _is_on_device(x) or power.facts.shape in ((), (1,)):
        return None
    power = op.Expand(power, op.Shape(x))
    return op.Pow(op.Expand(x, op.Shape(power)), power)


def _einsum(node: Node) -> Tensor | None:
    """The kernel does not broadcast axes of length 1, and reads past their end in silence."""
    if len(node.operands) == 1 or any(x.facts.shape is None for x in node.operands):
        return None
    labels, result = spelt_out(node.attr("equation"), [x.rank for x in node.operands])
    operands = node.operands
    for i, j in itertools.permutations(range(len(labels)), 2):
        x, other = operands[i], operands[j]
        there = [labels[j].find(letter) for letter in labels[i]]
        wanted = [
            1 if axis < 0 or other.shape[axis] == size else other.size(axis)
            for size, axis in zip(x.shape, there, strict=True)
        ]
        if any(isinstance(size, Tensor) or size != 1 for size in wanted):
            operands[i] = op.Expand(x, vector(*wanted))
    return op.Einsum(*operands, equation=f"{','.join(labels)}->{result}")


def _is_nan(node: Node) -> Tensor | None:
    """Not `x != x`, which a shader compiler may take to be false."""
    return ~(node.input <= np.inf) if _is_on_device(node.input) else None


def _split(node: Node) -> list[Tensor] | None:
    """A shader binds each output, and a device need not allow more than eight buffers."""
    x, axis = node.input, node.attr("axis")
    if len(node.outputs) < _MOST_BUFFERS or not _is_on_device(x):
        return None
    if (sizes := node.optional(1)) is None:
        size = -(-op.Shape(x)[axis] // len(node.outputs))
        ends = [size * count for count in range(1, len(node.outputs) + 1)]
    else:
        totals = op.CumSum(sizes, 0) if sizes.constant is None else np.cumsum(sizes.constant)
        ends = [as_tensor(totals[index]) for index in range(len(node.outputs))]
    bounds = itertools.pairwise([vector(0), *map(vector, ends)])
    return [op.Slice(x, start, end, [axis]) for start, end in bounds]


def _scatter_elements(node: Node) -> Tensor | None:
    """Indices that were int32 stay so, as the CPU would have to widen and reshape them."""
    data, indices, updates = node.operands
    if (narrow := _before_widening(indices)) is None:
        return None
    return op.ScatterElements(data, narrow, updates, **node.attrs)


def _before_widening(indices: Tensor) -> Tensor | None:
    if (maker := indices.node) is None or maker.domain:
        return None
    if maker.op_type == "Cast":
        return maker.input if maker.input.facts.dtype == np.int32 else None
    if maker.op_type not in ("Reshape", "Identity"):
        return None
    if (narrow := _before_widening(maker.input)) is None or maker.op_type == "Identity":
        return narrow
    return op.Reshape(narrow, maker.operands[1], **maker.attrs)


_FORMS: dict[str, Form] = {
    "ConstantOfShape": _constant_of_shape,
    "Einsum": _einsum,
    "IsNaN": _is_nan,
    "Log": _log,
    "LogSoftmax": _log_softmax,
    "MaxPool": max_pool,
    "Pow": _pow,
    "ReduceLogSumExp": _log_sum_exp,
    "ScatterElements": _scatter_elements,
    "Size": _size,
    "Split": _split,
}
