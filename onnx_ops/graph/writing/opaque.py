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

    def copy(self, x: ir.Value, result: ir.Value) -> None:
        """Make `result` a copy of `x` that forgets all that was inferred of its shape."""
        state = ir.Value(name=self._claim("opaque/argument"), type=result.type)
        self._through_loop(x, state, result)

    @cached_property
    def _zero(self) -> ir.Value:
        zero = self._append("Constant", value=ir.tensor(np.array(0, np.int64)))
        state = self._scalar(_INT64)
        result = ir.Value(name=self._claim("opaque/Loop"), type=state.type, shape=state.shape)
        self._through_loop(zero, state, result)
        return result

    def _through_loop(self, x: ir.Value, state: ir.Value, result: ir.Value) -> None:
        """A Loop that passes its `state` on once. onnxruntime folds no Loop."""
        trip, condition = map(self._scalar, (_INT64, _BOOL))
        copies = [self._node("Identity", value) for value in (condition, state)]
        results = [copy.outputs[0] for copy in copies]
        for passed, source in zip(results, (condition, state), strict=True):
            passed.type, passed.shape = source.type, source.shape
        body = ir.Graph([trip, condition, state], results, nodes=copies, name="body")
        one, true = (
            self._append("Constant", value=ir.tensor(np.array(item)))
            for item in (np.int64(1), True)
        )
        name = self._claim_node("opaque/Loop")
        self._nodes.append(
            ir.node("Loop", [one, true, x], {"body": body}, outputs=[result], name=name)
        )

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
