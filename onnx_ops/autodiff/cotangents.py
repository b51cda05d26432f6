"""Zeros and sums of cotangents. The cotangent of a sequence is a sequence of the same shapes."""

import numpy as np

from onnx_ops.graph.activity import is_level
from onnx_ops.graph.builder import op
from onnx_ops.graph.helpers import full, zeros_like
from onnx_ops.graph.nodes import Tensor
from onnx_ops.graph.replay import control_flow
from onnx_ops.graph.shapes.tensor_info import DType


def cotangent_type(tensor: Tensor) -> DType | None:
    """Quantised levels get a float32 gradient, as if they were continuous."""
    return np.dtype(np.float32) if is_level(tensor) else tensor.facts.dtype


def zeros(like: Tensor) -> Tensor:
    if like.facts.container is None:
        return full(op.Shape(like), 0, np.float32) if is_level(like) else zeros_like(like)
    return control_flow("SequenceMap", [like], {"body": zeros_like})[0]


def add(first: Tensor, second: Tensor) -> Tensor:
    if first.facts.container is None:
        return first + second
    return control_flow("SequenceMap", [first, second], {"body": Tensor.__add__})[0]


def or_zeros(g: Tensor | None, like: Tensor) -> Tensor:
    return zeros(like) if g is None else g
