"""onnxruntime's own fused operators, restated in standard ones as a model is read."""

from collections.abc import Callable

from onnx_ops.graph.builder import Tensor
from onnx_ops.graph.nodes import Node

# (domain, operator): the outputs of the standard nodes that replace it.
LOWERINGS: dict[tuple[str, str], Callable[[Node], list[Tensor]]] = {}
