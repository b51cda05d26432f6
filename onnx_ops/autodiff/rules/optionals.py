"""Optional values. The cotangent of an optional is an optional that holds its element's."""

from onnx_ops.autodiff.registry import vjp
from onnx_ops.graph import Node, Tensor, op


@vjp("Optional")
def wrap(node: Node, g: Tensor) -> Tensor:
    return op.OptionalGetElement(g)


@vjp("OptionalGetElement")
def unwrap(node: Node, g: Tensor) -> Tensor:
    container = node.input.facts.container
    return op.Optional(g) if container and container.HasField("optional_type") else g
