"""The types and shapes of one node's outputs: ONNX's own inference, sharpened with symbols."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnx_ops.errors import GraphError
from onnx_ops.graph.shapes import attention, einsum, symbols
from onnx_ops.graph.shapes.disputed import disputed_axes, has_disputed_count, without_sizes
from onnx_ops.graph.shapes.known_values import items_of, known_value
from onnx_ops.graph.shapes.onnx_inference import onnx_inference
from onnx_ops.graph.shapes.symbols import Dim, Shape, Symbol
from onnx_ops.graph.shapes.tensor_info import TensorInfo, facts_of_type

_BROADCASTING = frozenset(
    (
        "Add Sub Mul Div Pow Mod Max Min Sum Mean Where And Or Xor Equal Less LessOrEqual "
        "Greater GreaterOrEqual PRelu"
    ).split()
)
_WINDOWED = frozenset(["Conv", "MaxPool", "AveragePool", "LpPool"])
_SAME_SHAPE = frozenset(["GroupNormalization", "MeanVarianceNormalization", "CumSum", "Pad"])


def infer(
    schema: OpSchema,
    opset: int,
    attrs: Mapping[str, Any],
    inputs: Sequence[TensorInfo | None],
    n: int,
) -> list[TensorInfo]:
    """What is known of the `n` outputs. Raises `GraphError` if the node is invalid."""
    if any(x is not None and x.dtype is None and x.container is None for x in inputs):
        return [TensorInfo(_fixed_type(schema))] * n
    if schema.name == "STFT":  # older releases of onnx infer with another default than they state
        attrs = {"onesided": 1, **attrs}
    outputs = onnx_inference(schema, opset, attrs, inputs, n)
    if outputs[0].container is not None and not schema.domain:
        return [_with_element_rank(outputs[0], schema.name, inputs)]
    if schema.domain or not inputs or inputs[0] is None or inputs[0].container is not None:
        return outputs
    source = inputs[0]
    if schema.name == "Einsum" and outputs[0].shape is not None:
        shapes = [x.shape for x in inputs if x is not None and x.shape is not None]
        if len(shapes) == len(inputs):
            return [replace(outputs[0], shape=einsum.result_shape(attrs["equation"], shapes))]
    if schema.name == "Attention":
        pairs = zip(outputs, attention.output_shapes(attrs, inputs), strict=False)
        return [replace(output, shape=shape) for output, shape in pairs]
    if has_disputed_count(schema.name, inputs):
        return [replace(outputs[0], shape=symbols.unknown(1))]
    if hidden := without_sizes(inputs, disputed_axes(schema.name, attrs, inputs)):
        inputs = [hidden.get(index, facts) for index, facts in enumerate(inputs)]
        outputs = onnx_inference(schema, opset, attrs, inputs, n)
    source, first = hidden.get(0, source), outputs[0]
    _check_static_sizes(schema.name, attrs, inputs, first.shape)
    if first.dtype is None and schema.name in _SAME_SHAPE:
        first = TensorInfo(source.dtype)
    elif first.dtype is None:  # older releases of onnx infer nothing for LessOrEqual
        first = replace(first, dtype=_fixed_type(schema))
    shape = _sharper_shape(schema.name, attrs, inputs, source.shape, first.shape)
    first = first if shape is None else TensorInfo(first.dtype, shape)
    if schema.name == "MaxPool":
        return [replace(output, shape=first.shape) for output in outputs]
    if n == 1 and (known := known_value(schema.name, attrs, inputs, first)) is not None:
        first = TensorInfo(first.dtype, first.shape, known)
    return [first, *outputs[1:]]


def _check_static_sizes(
    op_type: str,
    attrs: Mapping[str, Any],
    inputs: Sequence[TensorInfo | None],
    result: Shape | None,
) -> None:
    """Mistakes that ONNX's inference lets through, though no run could succeed."""
    source = None if inputs[0] is None else inputs[0].shape
    if source is None or result is None or len(inputs) < 2 or inputs[1] is None:
        return
    if op_type == "Reshape":
        before, after = symbols.product(source), symbols.product(result)
        if isinstance(before, int) and isinstance(after, int) and before != after:
            raise GraphError(f"{before} elements cannot be reshaped to {list(result)}")
    if op_type == "Gather" and (indices := inputs[1].constant) is not None:
        size = source[attrs.get("axis", 0)]
        if isinstance(size, int) and ((indices < -size) | (indices >= size)).any():
            raise GraphError(f"the index {indices} is out of range for an axis of {size}")


def _with_element_rank(
    output: TensorInfo, op_type: str, inputs: Sequence[TensorInfo | None]
) -> TensorInfo:
    """A sequence keeps only its elements' rank, since a loop may add ones of other sizes."""
    assert output.container is not None
    if not output.container.HasField("sequence_type"):
        return output
    element = inputs[1] if op_type == "SequenceInsert" else None
    element = element or facts_of_type(output.container.sequence_type.elem_type)
    element = TensorInfo(output.dtype, element.shape and symbols.unknown(len(element.shape)))
    return replace(output, container=onnx.helper.make_sequence_type_proto(element.type_proto()))


def _fixed_type(schema: OpSchema) -> Any:
    """The output type of an operator that has only one, such as Shape or Less."""
    types = list(schema.outputs[0].types)
    return {
        "tensor(int64)": ir.DataType.INT64.numpy(),
        "tensor(bool)": ir.DataType.BOOL.numpy(),
    }.get(types[0] if len(types) == 1 else "")


def _sharper_shape(
    op_type: str,
    attrs: Mapping[str, Any],
    inputs: Sequence[TensorInfo | None],
    source: Shape | None,
    inferred: Shape | None,
) -> Shape | None:
    """The first output's shape, where more can be proven than ONNX found."""
    shapes = [facts.shape for facts in inputs if facts is not None and facts.shape is not None]
    complete = len(shapes) == sum(facts is not None for facts in inputs)
    second = inputs[1] if len(inputs) > 1 else None
    if op_type == "Reshape":
        return _reshaped(source, items_of(second), bool(attrs.get("allowzero")))
    if op_type == "ConstantOfShape":
        return _as_shape(inputs[0])
    if op_type == "Range":
        start, limit, step = (items_of(facts) for facts in inputs)
        counts_up = start is not None and step is not None and start == 0 and step == 1
        if counts_up and limit is not None and isinstance(limit.item(), Symbol):
            return (limit.item(),)
    if source is None:
        return None
    if op_type in _BROADCASTING:
        return symbols.broadcast(shapes) if complete else None
    if op_type == "ConvTranspose" and complete:
        channels = symbols.product([shapes[1][1], attrs.get("group", 1)])
        if wanted := attrs.get("output_shape"):
            return (source[0], channels, *wanted[2 - len(source) :])
        certain = inferred is not None and attrs.get("auto_pad", "NOTSET") == "NOTSET"
        return (
            source[0],
            channels,
            *(inferred if certain and inferred else symbols.unknown(len(source)))[2:],
        )
    if op_type in _WINDOWED and complete:
        kernel = attrs.get("kernel_shape") or shapes[1][2:]
        channels = shapes[1][0] if op_type == "Conv" else source[1]
        inferred = inferred or (source[0], channels, *symbols.unknown(len(kernel)))
        return (*inferred[:2], *_window_counts(source[2:], kernel, attrs, inferred[2:]))
    if op_type == "MatMul" and inferred is not None and min(map(len, shapes)) >= 2:
        return (*symbols.broadcast([shape[:-2] for shape in shapes]), *inferred[-2:])
    if op_type == "Expand" and (target := _as_shape(second)) is not None:
        return symbols.broadcast([source, target])
    if op_type == "Flatten":
        axis = attrs.get("axis", 1)
        return symbols.product(source[:axis]), symbols.product(source[axis:])
    if op_type == "Slice":
        return _sliced(source, inputs, inferred)
    if inferred is None:
        return _rank_only(op_type, attrs, source, second)
    return None


def _as_shape(facts: TensorInfo | None) -> Shape | None:
    items = items_of(facts)
    return None if items is None else tuple(Symbol() if x is None else x for x in items.flat)


def _reshaped(source: Shape | None, target: Any, allow_zero: bool) -> Shape | None:
    if target is None:
        return None
    dims: list[Dim | None] = [None if item == -1 else item for item in target.flat]
    for axis, dim in enumerate(dims):
        if dim == 0 and not allow_zero:
            dims[axis] = source[axis] if source is not None and axis < len(source) else None
    if source is not None and dims.count(None) == 1:
        dims[dims.index(None)] = symbols.quotient(source, [dim for dim in dims if dim is not None])
    return tuple(Symbol() if dim is None else dim for dim in dims)


def _window_counts(
    source: Shape, kernel: Sequence[Dim], attrs: Mapping[str, Any], inferred: Shape
) -> list[Dim]:
    rank = len(source)
    pads = attrs.get("pads") or [0] * 2 * rank
    strides, dilations = (attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    mode = attrs.get("auto_pad", "NOTSET")
    counts: list[Dim] = []
    for axis, (size, taps) in enumerate(zip(source, kernel, strict=True)):
        is_irregular = attrs.get("ceil_mode") or (mode.startswith("SAME") and dilations[axis] > 1)
        if isinstance(taps, Symbol) or (is_irregular and isinstance(size, Symbol)):
            counts.append(Symbol())
        elif isinstance(size, int):
            counts.append(inferred[axis])
        else:
            padding = pads[axis] + pads[axis + rank] if mode == "NOTSET" else 0
            lost = 0 if mode.startswith("SAME") else (taps - 1) * dilations[axis] - padding
            recipe = ("windows", lost, strides[axis])
            counts.append(size if recipe[1:] == (0, 1) else symbols.derived([size], recipe))
    return counts


def _sliced(
    source: Shape, inputs: Sequence[TensorInfo | None], inferred: Shape | None
) -> Shape | None:
    """Axes that a Slice does not name keep their size, even if its bounds are dynamic."""
    if len(inputs) < 4 or inputs[3] is None or (axes := inputs[3].constant) is None or not source:
        return inferred or symbols.unknown(len(source))
    cut = {int(axis) % len(source) for axis in axes.flat}
    inferred = inferred or symbols.unknown(len(source))
    return tuple(inferred[axis] if axis in cut else dim for axis, dim in enumerate(source))


def _rank_only(
    op_type: str, attrs: Mapping[str, Any], source: Shape, axes: TensorInfo | None
) -> Shape | None:
    """ONNX gives up on the rank when axes or pads are run-time inputs, though it is certain."""
    if op_type in _SAME_SHAPE - {"Pad"}:
        return source
    reduces = op_type.startswith("Reduce")
    if op_type in ("Pad", "Tile", "Resize", "TopK") or (reduces and attrs.get("keepdims", 1)):
        return symbols.unknown(len(source))
    items = items_of(axes)
    if items is None:
        return None
    if op_type == "Unsqueeze":
        return symbols.unknown(len(source) + items.size)
    if items.size and (reduces or op_type == "Squeeze"):
        return symbols.unknown(len(source) - items.size)
    if reduces:
        return source if attrs.get("noop_with_empty_axes") else ()
    return None
