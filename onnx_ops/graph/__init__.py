"""Build ONNX graphs with Python arithmetic. docs/composing.md is the guide."""

from onnx_ops.graph.builder import input, op, vector, weight
from onnx_ops.graph.control import call, cond, loop, scan, while_loop
from onnx_ops.graph.files.atomic import atomic_write
from onnx_ops.graph.files.models import ModelLike, load, save
from onnx_ops.graph.helpers import (
    arange,
    fails_if,
    full,
    guarded,
    reshape_like,
    sum_over_ranks,
    zeros_like,
)
from onnx_ops.graph.nodes import Node, Size, Tensor, as_tensor, constant
from onnx_ops.graph.reading.inclusion import ModelTensors, include
from onnx_ops.graph.writing.serialize import build

__all__ = [
    "ModelLike",
    "ModelTensors",
    "Node",
    "Size",
    "Tensor",
    "arange",
    "as_tensor",
    "atomic_write",
    "build",
    "call",
    "cond",
    "constant",
    "fails_if",
    "full",
    "guarded",
    "include",
    "input",
    "load",
    "loop",
    "op",
    "reshape_like",
    "save",
    "scan",
    "sum_over_ranks",
    "vector",
    "weight",
    "while_loop",
    "zeros_like",
]
