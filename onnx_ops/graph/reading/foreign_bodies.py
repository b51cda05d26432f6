"""Foreign nodes with subgraphs, such as onnxruntime's BeamSearch. We only carry them along."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_ops.graph.control import Results, as_list, trace
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.graph.nodes import Node, Tensor, attach
from onnx_ops.graph.shapes.tensor_info import TensorInfo

# The entry of a node's `attrs` that holds its `Signature`, and is not written.
SIGNATURE = "onnx_ops.signature"


@dataclass(frozen=True)
class Interface:
    """A subgraph's inputs and outputs as the file declares them. A kernel may check any of it."""

    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]


@dataclass(frozen=True)
class Signature:
    """What no schema tells us of the node. `bodies` goes by the attributes' names."""

    domain: str
    bodies: Mapping[str, Interface]
    outputs: Sequence[TensorInfo]


class _NodeWithBodies(Node):
    @property
    def sources(self) -> list[Tensor]:
        return self.operands + self.captures


def foreign_call(
    op_type: str, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any], opset: int
) -> list[Tensor]:
    """The node's outputs. `attrs` has a callable for each subgraph, and the `SIGNATURE`."""
    signature: Signature = attrs[SIGNATURE]
    bodies = {
        name: trace(_as_declared(attrs[name], interface), list(interface.inputs.values()))
        for name, interface in signature.bodies.items()
    }
    node = _NodeWithBodies(op_type, list(inputs), {**attrs, **bodies}, signature.domain, opset)
    return list(attach(node, signature.outputs))


def _as_declared(build: Callable[..., Results], interface: Interface) -> Callable[..., Results]:
    def body(*inputs: Tensor) -> list[Tensor]:
        pairs = zip(as_list(build(*inputs)), interface.outputs.values(), strict=False)
        return [assume_shape(x, declared.shape) for x, declared in pairs]

    return body


def interface_names(node: Node, attribute: str) -> tuple[list[str], list[str]]:
    """The names that a subgraph's inputs and outputs must keep. Standard nodes need none."""
    if SIGNATURE not in node.attrs:
        return [], []
    interface = node.attrs[SIGNATURE].bodies[attribute]
    return list(interface.inputs), list(interface.outputs)
