"""Find the builder's redundant tensors. Named ones, which users can refer to, are all kept."""

from collections.abc import Hashable, Iterable

import numpy as np

from onnx_ops.graph.builder import Tensor, constant
from onnx_ops.graph.nodes import Node


class Simplifier:
    """Maps each tensor to the earliest one that provably has the same value."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._replacements: dict[Tensor, Tensor] = {}
        self._literals: dict[Hashable, Tensor] = {}
        self._seen: dict[Hashable, list[Tensor]] = {}
        self._visit(nodes)

    def __call__(self, tensor: Tensor) -> Tensor:
        tensor = self._replacements.get(tensor, tensor)
        if tensor.data is None or tensor.name or (value := tensor.constant) is None:
            return tensor
        return self._literals.setdefault((value.dtype, value.shape, value.tobytes()), tensor)

    def _visit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            for body in [*node.bodies, *filter(None, [node.function])]:
                self._visit(body.nodes)
            twins = self._equivalent(node)
            if twins is not node.outputs and not any(tensor.name for tensor in node.outputs):
                self._replacements.update(zip(node.outputs, twins, strict=True))

    def _equivalent(self, node: Node) -> list[Tensor]:
        if node.domain or node.bodies or node.is_random:
            return node.outputs
        if node.op_type == "Identity":
            return [self(node.input)]
        known = node.output.facts.known
        key: Hashable
        if known is not None and all(item is not None for item in known.flat):
            if (value := node.output.constant) is not None:
                return [self(constant(value))]
            key = (node.output.dtype, known.shape, tuple(known.flat))
        else:
            inputs = tuple(None if x is None else self(x) for x in node.inputs)
            attrs = tuple((name, _spelling(value)) for name, value in node.attrs.items())
            key = (node.op_type, inputs, attrs, len(node.outputs))
        return self._seen.setdefault((node.scope, key), node.outputs)


def _spelling(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return repr(value)
