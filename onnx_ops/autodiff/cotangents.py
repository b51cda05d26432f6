"""Zeros and sums of cotangents. The cotangent of a sequence is a sequence of the same shapes."""

from onnx_ops.graph.helpers import zeros_like
from onnx_ops.graph.nodes import Tensor
from onnx_ops.graph.replay import control_flow


def zeros(like: Tensor) -> Tensor:
    if like.facts.container is None:
        return zeros_like(like)
    return control_flow("SequenceMap", [like], {"body": zeros_like})[0]


def add(first: Tensor, second: Tensor) -> Tensor:
    if first.facts.container is None:
        return first + second
    return control_flow("SequenceMap", [first, second], {"body": Tensor.__add__})[0]


def or_zeros(g: Tensor | None, like: Tensor) -> Tensor:
    return zeros(like) if g is None else g
