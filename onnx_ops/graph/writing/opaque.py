"""Nodes that hide a size or a value from onnxruntime's inference, and change no result."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnx_ops.graph.numpy_syntax import END

_INT64, _BOOL = ir.DataType.INT64, ir.DataType.BOOL


class Opaque:
    """Appends to `nodes`, those of one graph. `claim` makes a tensor's or a node's name unique."""

    def __init__(
        self, nodes: list[ir.Node], claim: Callable[[str], str], claim_node: Callable[[str], str]
    ) -> None:
        self._nodes, self._claim, self._claim_node = nodes, claim, claim_node

    def sizes(self, x: ir.Value) -> ir.Value:
        """`x`, of sizes that cannot be inferred. It is not copied."""
        sizes = self._append("Add", self._append("Shape", x), self._zero)
        return self._append("Reshape", x, sizes, allowzero=1)

    def rank(self, x: ir.Value) -> ir.Value:
        """`x`, of a rank that cannot be inferred. It is not copied."""
        end = self._append("Constant", value=ir.tensor(np.array([END], np.int64)))
        start = self._append("Mul", end, self._zero)
        sizes = self._append("Slice", self._append("Shape", x), start, end)
        return self._append("Reshape", x, sizes, allowzero=1)

    def value(self, x: ir.Value) -> ir.Value:
        """A small float32 `x`, which cannot be folded to a constant."""
        return self._append("Add", x, self._append("Cast", self._zero, to=int(ir.DataType.FLOAT)))

    @cached_property
    def _zero(self) -> ir.Value:
        """The state of a Loop that passes it on once, since onnxruntime folds no Loop."""
        trip, condition, state = map(self._scalar, (_INT64, _BOOL, _INT64))
        copies = [self._node("Identity", x) for x in (condition, state)]
        results = [copy.outputs[0] for copy in copies]
        for result, source in zip(results, (condition, state), strict=True):
            result.type, result.shape = source.type, source.shape
        body = ir.Graph([trip, condition, state], results, nodes=copies, name="body")
        one, true, zero = (
            self._append("Constant", value=ir.tensor(np.array(item)))
            for item in (np.int64(1), True, np.int64(0))
        )
        result = self._append("Loop", one, true, zero, body=body)
        result.type, result.shape = state.type, state.shape
        return result

    def _scalar(self, dtype: ir.DataType) -> ir.Value:
        name = self._claim("opaque/argument")
        return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape([]))

    def _node(
        self, op_type: str, *inputs: ir.Value, **attrs: int | ir.Graph | ir.TensorProtocol
    ) -> ir.Node:
        output = ir.Value(name=self._claim(f"opaque/{op_type}"))
        name = self._claim_node(f"opaque/{op_type}")
        return ir.node(op_type, inputs, attrs, outputs=[output], name=name)

    def _append(
        self, op_type: str, *inputs: ir.Value, **attrs: int | ir.Graph | ir.TensorProtocol
    ) -> ir.Value:
        self._nodes.append(self._node(op_type, *inputs, **attrs))
        return self._nodes[-1].outputs[0]
