"""Nodes of the standard domain that onnxruntime runs and today's ONNX does not define.

They are replaced as they are read, because a file of our opset could not hold them.
"""

from collections.abc import Mapping

import numpy as np

from onnx_ops.errors import GraphError
from onnx_ops.graph.builder import op
from onnx_ops.graph.nodes import Node, Tensor, constant, standard_outputs

_END = np.iinfo(np.int64).max


def standardise(node: Node) -> list[Tensor] | None:
    """The outputs of the standard nodes that replace `node`, or `None` if it is standard."""
    try:
        result = _replacement(node)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        cause = error.cause if isinstance(error, GraphError) else None
        cause = cause or "it lacks an input or an attribute that it needs"
        raise GraphError(cause, node=str(node)) from error
    return None if result is None else [result]


def _replacement(node: Node) -> Tensor | None:
    attrs: Mapping[str, float] = node.attrs
    match node.op_type:
        case "Affine":
            return node.input * attrs.get("alpha", 1.0) + attrs.get("beta", 0.0)
        case "Crop":
            return _crop(node)
        case "DynamicSlice":
            return op.Slice(*node.inputs)
        case "ImageScaler":
            bias = np.reshape(attrs["bias"], (-1, 1, 1))
            return node.input * attrs.get("scale", 1.0) + constant(bias, node.input.dtype)
        case "MeanVarianceNormalization" if node.opset < 9:
            return _normalised_image(node)
        case "MemcpyFromHost" | "MemcpyToHost":
            return op.Identity(node.input)
        case "ParametricSoftplus":
            return op.Softplus(node.input * attrs["beta"]) * attrs["alpha"]
        case "Range" if any(x.facts.shape == (1,) for x in node.operands):
            # The kernel takes vectors of one element. Inference refuses them once they are folded.
            return op.Range(*(op.Squeeze(x) for x in node.operands))
        case "Scale":
            return node.input * attrs.get("scale", 1.0)
        case "ScaledTanh":
            return op.Tanh(node.input * attrs["beta"]) * attrs["alpha"]
        case "STFT" if len(node.input.facts.shape or ()) == 2:
            # A real signal may lack the last axis of size 1.
            inputs = [node.input.unsqueeze(2), *node.inputs[1:]]
            return standard_outputs("STFT", inputs, attrs)[0]
    return None


def _crop(node: Node) -> Tensor:
    left, top, right, bottom = node.attrs["border"]
    ends = [-bottom or _END, -right or _END]
    if size := node.attrs.get("scale"):
        ends = [top + size[0], left + size[1]]
    return op.Slice(node.input, [top, left], ends, [2, 3])


def _normalised_image(node: Node) -> Tensor:
    axes = [0, 1, 2, 3] if node.attrs.get("across_channels") else [0, 2, 3]
    centred = node.input - node.input.mean(axes, keepdims=True)
    if not node.attrs.get("normalize_variance", 1):
        return centred
    return centred / op.Sqrt((centred * centred).mean(axes, keepdims=True))
