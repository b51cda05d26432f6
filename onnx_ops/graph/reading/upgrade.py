"""Restate nodes of opsets 7 to 17 in opset 18.

`onnx.version_converter` is not used: it needs the whole model in one protobuf, drops local
functions, and leaves Upsample and Resize-10 with the newer, different coordinate rule.
"""

from typing import Any

import numpy as np

from onnx_ops.errors import GraphError
from onnx_ops.graph.builder import op
from onnx_ops.graph.helpers import arange, reshape_like
from onnx_ops.graph.nodes import Node, Tensor, as_tensor, constant
from onnx_ops.graph.schemas import BASE_OPSET

OLDEST_OPSET = 7
_REDUCTIONS = ("L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare").split()

# Operator: the opset in which these attributes became its second and later inputs.
_ATTRIBUTES_TO_INPUTS: dict[str, tuple[int, list[str]]] = {
    "Clip": (11, ["min", "max"]),
    "Dropout": (12, ["ratio"]),
    "Pad": (11, ["pads", "value"]),
    "ReduceSum": (13, ["axes"]),
    "Slice": (10, ["starts", "ends", "axes"]),
    "Split": (13, ["split"]),
    "Squeeze": (13, ["axes"]),
    "TopK": (10, ["k"]),
    "Unsqueeze": (13, ["axes"]),
    "Upsample": (9, ["scales"]),
    **{f"Reduce{name}": (18, ["axes"]) for name in _REDUCTIONS},
}


def upgrade(node: Node, outputs: int) -> list[Tensor] | None:
    """Rewrite `node` in place, or return the outputs of the nodes that replace it."""
    opset, node.opset = node.opset, max(node.opset, BASE_OPSET)
    changed_in, names = _ATTRIBUTES_TO_INPUTS.get(node.op_type, (0, []))
    if opset < changed_in:
        node.inputs += [_as_input(node, name, node.attrs.pop(name, None)) for name in names]
        while node.inputs[-1] is None:
            node.inputs.pop()
    match node.op_type:
        case "Softmax" | "LogSoftmax" | "Hardmax" if opset < 13:
            return _over_trailing_axes(node)
        case "Upsample" | "Resize" if opset < 11:
            return _resize(node)
        case "Resize" if opset < 13:
            empty = [x is not None and x.facts.shape == (0,) for x in node.inputs]
            node.inputs = [None if gone else x for x, gone in zip(node.inputs, empty, strict=True)]
        case "CastLike" if not node.attrs and node.operands[-1].facts.dtype is not None:
            # It has no kernel of its own, and would keep its second input alive.
            return [node.input.astype(node.operands[-1].dtype)]
        case "Squeeze" if (axes := node.optional(1)) is not None and axes.facts.shape == (0,):
            node.inputs.pop()  # onnxruntime squeezes every axis then, and ONNX infers that of none
        case "NonZero" if node.input.facts.shape == ():
            node.inputs = [node.input.unsqueeze(0)]  # as onnxruntime reads a scalar
        case "PRelu" if _slope_enlarges(*node.operands):
            node.inputs[0] = op.Expand(node.input, op.Shape(node.operands[1]))
        case "Scatter":
            node.op_type = "ScatterElements"
        case "Split" if opset < 18 and node.optional(1) is None:
            node.attrs["num_outputs"] = outputs
        case "RoiAlign" if opset < 16:
            node.attrs["coordinate_transformation_mode"] = "output_half_pixel"
        case "BatchNormalization" if opset < 14:
            return _batch_norm(node, outputs)
        case "GroupNormalization" if opset < 21:
            return [_group_norm(node)]
    return None


def _as_input(node: Node, name: str, value: Any) -> Tensor | None:
    if value is None:
        return None
    if name in ("min", "max", "value"):
        return constant(value, node.input.dtype)
    return constant([value] if name == "k" else value)


def _over_trailing_axes(node: Node) -> list[Tensor] | None:
    x, axis = node.input, node.attrs.setdefault("axis", 1)
    if axis == -1 or (x.facts.shape is not None and all(d == 1 for d in x.shape[axis:][1:])):
        return None
    return [reshape_like(getattr(op, node.op_type)(op.Flatten(x, axis=axis), axis=-1), x)]


def _slope_enlarges(x: Tensor, slope: Tensor) -> bool:
    """onnxruntime broadcasts PRelu's input too, while ONNX infers that it keeps its shape."""
    if x.facts.shape is None or slope.facts.shape is None:
        return False
    pairs = zip(reversed(x.shape), reversed(slope.shape), strict=False)
    return slope.rank > x.rank or any(size == 1 and other != 1 for size, other in pairs)


def _resize(node: Node) -> list[Tensor] | None:
    x, scales = node.operands
    if node.attrs.get("mode", "nearest") == "nearest":
        # The old rule rounds down along an axis that it enlarges, and up along one that it shrinks.
        factors = np.ones(1) if node.op_type == "Upsample" else scales.constant
        if factors is None or factors.min() < 1 < factors.max():
            return [_nearest_by_axis(x, scales)]
        node.attrs["nearest_mode"] = "ceil" if factors.min() < 1 else "floor"
    node.op_type, node.inputs = "Resize", [x, None, scales]
    node.attrs["coordinate_transformation_mode"] = "asymmetric"
    return None


def _nearest_by_axis(x: Tensor, scales: Tensor) -> Tensor:
    """A nearest Resize-10 that may round both ways, which no later Resize does."""
    rank = count if isinstance(count := scales.size(0), int) else x.rank
    sizes = op.Shape(x)
    counts = (sizes.astype(np.float32) * scales).astype(np.int64)
    # onnxruntime copies its input whenever the shape stays the same.
    steps = op.Where((~op.Equal(counts, sizes)).astype(np.int64).sum() > 0, scales, 1)
    for axis in range(rank):
        if scales.constant is None or scales.constant[axis] != 1:
            at = arange(counts[axis]).astype(np.float32) / steps[axis]
            nearest = op.Where(steps[axis] < 1, op.Ceil(at), op.Floor(at)).astype(np.int64)
            x = op.Gather(x, op.Min(nearest, as_tensor(x.size(axis) - 1)), axis=axis)
    return x


def _batch_norm(node: Node, outputs: int) -> list[Tensor] | None:
    if outputs > 1:
        raise GraphError(
            "its training form before opset 14 is not supported",
            node=str(node),
            remedy="Export the model in inference mode, or with a newer opset",
        )
    if node.attrs.pop("spatial", 1):
        return None
    x, scale, bias, mean, variance = node.operands
    return [(x - mean) / op.Sqrt(variance + node.attr("epsilon")) * scale + bias]


def _group_norm(node: Node) -> Tensor:
    """Before opset 21, scale and bias have one element for each group, not for each channel."""
    x, scale, bias = node.operands
    groups = op.Reshape(x, [0, node.attrs["num_groups"], -1])
    centred = groups - groups.mean(2, keepdims=True)
    variance = (centred * centred).mean(2, keepdims=True)
    gain = scale.unsqueeze(1) / op.Sqrt(variance + node.attrs.get("epsilon", 1e-5))
    return reshape_like(centred * gain + bias.unsqueeze(1), x)
