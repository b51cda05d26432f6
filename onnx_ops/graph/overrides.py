"""What registered gradient rules change about reading a graph. `autodiff.registry` fills this."""

from collections.abc import Callable, Sequence

from onnx_ops.graph.nodes import Node
from onnx_ops.graph.shapes.tensor_info import TensorInfo

# A domain and an operator's name.
Key = tuple[str, str]

# The operators for which the user gave a rule or a lowering. Nothing of ours takes their place.
OVERRIDDEN: set[Key] = set()
# What the outputs of a foreign node are, given what the file declares of them.
FOREIGN_OUTPUTS: dict[Key, Callable[[Node, Sequence[TensorInfo]], Sequence[TensorInfo]]] = {}


def is_overridden(node: Node) -> bool:
    return (node.domain, node.op_type) in OVERRIDDEN
