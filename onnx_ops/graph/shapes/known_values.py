"""Follow small integer tensors through the nodes that compute shapes."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_ops.graph.schemas import VIEWS
from onnx_ops.graph.shapes import symbols
from onnx_ops.graph.shapes.symbols import Symbol
from onnx_ops.graph.shapes.tensor_info import MAX_KNOWN_ELEMENTS, Array, TensorInfo

Item = int | Symbol | None


def _is_size(item: Item) -> bool:
    return isinstance(item, Symbol) or (item is not None and item >= 0)


def _add(a: Item, b: Item) -> Item:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    if not (_is_size(a) and _is_size(b)):
        return None
    if a == 0 or b == 0:
        return a or b
    return symbols.derived([x for x in (a, b) if isinstance(x, Symbol)], ("sum", a, b))


def _on_numbers(function: Callable[..., Item]) -> Callable[..., Item]:
    return lambda *items: function(*items) if all(isinstance(x, int) for x in items) else None


def _multiply(a: Item, b: Item) -> Item:
    if a is None or b is None:
        return None
    exact = (isinstance(a, int) and isinstance(b, int)) or (_is_size(a) and _is_size(b))
    return symbols.product([a, b]) if exact else None


def _divide(a: Item, b: Item) -> Item:
    if a is None or b is None or b == 0 or not (_is_size(a) and _is_size(b)):
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    operands = [x for x in (a, b) if isinstance(x, Symbol)]
    return symbols.quotient([a], [b]) or symbols.derived(operands, ("floor", a, b))


def _equal(a: Item, b: Item) -> bool | None:
    if a is None or b is None:
        return None
    if a is b or (isinstance(a, int) and isinstance(b, int)):
        return a == b
    return None if _is_size(a) and _is_size(b) else False


_ELEMENTWISE: dict[str, Callable[..., Item]] = {
    "Add": _add,
    "Sub": _on_numbers(operator.sub),
    "Mul": _multiply,
    "Div": _divide,
    "Equal": _equal,
    "Mod": _on_numbers(lambda a, b: a % b if b > 0 else None),
    "Neg": _on_numbers(operator.neg),
    "Abs": _on_numbers(abs),
    "Min": _on_numbers(lambda *items: min(items)),
    "Max": _on_numbers(lambda *items: max(items)),
    "Less": _on_numbers(operator.lt),
    "LessOrEqual": _on_numbers(operator.le),
    "Greater": _on_numbers(operator.gt),
    "GreaterOrEqual": _on_numbers(operator.ge),
    "And": _on_numbers(operator.and_),
    "Or": _on_numbers(operator.or_),
    "Not": _on_numbers(operator.not_),
    "Where": lambda condition, a, b: None if condition is None else a if condition else b,
}


def items_of(facts: TensorInfo | None) -> Array | None:
    """The elements of a small tensor of static shape, with `None` for each unknown one."""
    if facts is None or facts.shape is None:
        return None
    if facts.known is not None:
        return facts.known
    static = [dim for dim in facts.shape if isinstance(dim, int)]
    if len(static) < len(facts.shape) or max([0, *static, math.prod(static)]) > MAX_KNOWN_ELEMENTS:
        return None
    return np.full(static, None, object)


def known_value(
    op_type: str, attrs: Mapping[str, Any], inputs: Sequence[TensorInfo | None], output: TensorInfo
) -> Array | None:
    """What is known of the elements of a node's only output."""
    first = inputs[0] if inputs else None
    if first is None:
        return None
    if op_type == "Identity":
        return first.known
    blank = items_of(output)
    if blank is None or output.dtype not in (np.int64, np.int32, np.bool_):
        return None
    value = _evaluate(op_type, attrs, inputs, first, output, blank)
    if value is None or np.size(value) != blank.size:
        return None
    return np.array(value, object).reshape(blank.shape)


def _evaluate(
    op_type: str,
    attrs: Mapping[str, Any],
    inputs: Sequence[TensorInfo | None],
    first: TensorInfo,
    output: TensorInfo,
    blank: Array,
) -> Any:
    if op_type in ("Shape", "Size"):
        if first.shape is None:
            return None
        if op_type == "Size":
            return symbols.product(first.shape)
        return first.shape[attrs.get("start") : attrs.get("end")]
    data = items_of(first)
    if data is None or data.dtype != object or all(x is None or x.known is None for x in inputs):
        return None
    if (op_type in _ELEMENTWISE and not attrs.get("fmod")) or op_type == "Concat":
        operands: list[Any] = [items_of(facts) for facts in inputs]
        if any(operand is None or operand.dtype != object for operand in operands):
            return None
        if op_type == "Concat":
            return np.concatenate(operands, attrs["axis"])
        return np.frompyfunc(_ELEMENTWISE[op_type], len(operands), 1)(*operands)
    # Anything else is followed only if its other inputs are constants: a guard is a Reshape
    # whose result is certain but whose success is not.
    rest: list[Any] = [None if facts is None else facts.constant for facts in inputs[1:]]
    if any(x is not None and value is None for x, value in zip(inputs[1:], rest, strict=True)):
        return None
    match op_type:
        case _ if op_type in VIEWS:
            return data
        case "Cast" if first.dtype in (np.int64, np.int32) and output.dtype != np.bool_:
            fits = all(not isinstance(item, int) or abs(item) < 2**31 for item in data.flat)
            return data if fits else None
        case "Cast" if first.constant is not None:
            return first.constant.astype(output.dtype).astype(object)
        case "Expand":
            return np.broadcast_to(data, blank.shape)
        case "ReduceProd" if blank.size == 1 and all(map(_is_size, data.flat)):
            return symbols.product(data.flat)
        case "ConstantOfShape":
            return np.full(blank.shape, attrs["value"].item(), object)
        case "Gather" if data.ndim == 1 and np.all((-len(data) <= rest[0]) & (rest[0] < len(data))):
            return data[rest[0]]
        # With these two, PyTorch reorders the pads of a Pad.
        case "Slice" if data.ndim and rest[0].size == 1:
            start, end, axis, step = (x if x is None else x.item() for x in [*rest, None, None][:4])
            return data[(slice(None),) * ((axis or 0) % data.ndim) + (slice(start, end, step),)]
        case "Transpose":
            return data.transpose(attrs.get("perm"))
    return None
