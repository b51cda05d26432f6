"""What the readers of a value demand of it, worked out backwards from a graph's outputs.

Inference runs forwards, and stops at a node that ONNX does not know. Only the main graph is
followed, since a branch that is never taken may demand what is false.
"""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from onnx_ops.graph.schemas import find_schema, input_type_names
from onnx_ops.graph.shapes.symbols import unknown
from onnx_ops.graph.shapes.tensor_info import TensorInfo

# The first input has the rank of the first output.
_KEEPS_RANK = frozenset(
    (
        "Abs AveragePool BatchNormalization Cast Ceil Celu Clip Conv ConvTranspose Cos CumSum "
        "Dropout Elu Erf Exp Floor Gelu GlobalAveragePool GlobalMaxPool GroupNormalization "
        "HardSigmoid HardSwish Identity InstanceNormalization LayerNormalization LeakyRelu Log "
        "LogSoftmax LpNormalization LRN MaxPool Mish Neg Pad PRelu Reciprocal Relu Resize "
        "RMSNormalization Round Selu Sigmoid Sin Slice Softmax Softplus Softsign Split Sqrt Tanh "
        "Tile TopK Transpose"
    ).split()
)
_BROADCASTING = frozenset("Add Sub Mul Div Pow Max Min Sum Mean".split())
_RANK_OF_FIRST_INPUT = {"Gemm": 2, "RNN": 3, "GRU": 3, "LSTM": 3}
# The inputs whose values decide the output's shape.
_SHAPING = {
    **dict.fromkeys("Expand Reshape Split Squeeze Tile TopK Unsqueeze".split(), (1,)),
    **{"ConstantOfShape": (0,), "Pad": (1, 3), "Resize": (3,), "Slice": (1, 2, 3, 4)},
}


class Demands:
    """The types and ranks that the values of `graph` must have if it is to run."""

    def __init__(self, graph: ir.Graph, opset: int) -> None:
        self._types: dict[ir.Value, ir.DataType] = {}
        self._ranks: dict[ir.Value, int] = {}
        for node in reversed(graph):
            if not node.domain and node.inputs and node.outputs:
                self._types |= self._input_types(node, opset)
                self._ranks |= self._input_ranks(node)

    def completed(self, value: ir.Value, facts: TensorInfo) -> TensorInfo:
        """`facts`, with the type and the rank that are demanded of `value` where it has none."""
        if facts.container is not None:
            return facts
        if facts.dtype is None and value in self._types:
            facts = replace(facts, dtype=self._types[value].numpy())
        if facts.shape is None and value in self._ranks:
            facts = replace(facts, shape=unknown(self._ranks[value]))
        return facts

    def _type(self, value: ir.Value) -> ir.DataType | None:
        if (data := _stored(value)) is not None:
            return data.dtype
        declared = value.dtype if isinstance(value.type, ir.TensorType) else None
        return declared or self._types.get(value)

    def _rank(self, value: ir.Value | None) -> int | None:
        if value is None:
            return None
        if (data := _stored(value)) is not None and not value.is_graph_input():
            return len(data.shape)
        # An empty shape is often written for an unknown one.
        return len(value.shape or ()) or self._ranks.get(value)

    def _input_types(self, node: ir.Node, opset: int) -> Iterator[tuple[ir.Value, ir.DataType]]:
        schema = find_schema(node.op_type, opset)
        if schema is None or node.op_type in ("If", "Loop", "Scan") or not schema.inputs:
            return
        names = input_type_names(schema)
        given = [(x, names[min(i, len(names) - 1)]) for i, x in enumerate(node.inputs) if x]
        made = [
            (x, formal.type_str) for x, formal in zip(node.outputs, schema.outputs, strict=False)
        ]
        bound = {name: dtype for x, name in [*given, *made] if (dtype := self._type(x))}
        yield from ((x, bound[name]) for x, name in given if name in bound)

    def _input_ranks(self, node: ir.Node) -> Iterator[tuple[ir.Value, int]]:
        inputs, rank = [x for x in node.inputs if x is not None], self._rank(node.outputs[0])
        if node.op_type in _RANK_OF_FIRST_INPUT:
            yield inputs[0], _RANK_OF_FIRST_INPUT[node.op_type]
        elif node.op_type in ("Conv", "ConvTranspose") and (kernel := self._rank(inputs[1])):
            yield inputs[0], kernel
        elif rank is None:
            return
        elif node.op_type in _KEEPS_RANK:
            yield inputs[0], rank
        elif node.op_type == "Concat":
            yield from ((x, rank) for x in inputs)
        elif node.op_type == "MatMul" and self._rank(inputs[1]) == 2:
            yield inputs[0], rank
        elif node.op_type in _BROADCASTING:
            lower = [x for x in inputs if (own := self._rank(x)) is not None and own < rank]
            if len(others := set(inputs).difference(lower)) == 1:
                yield others.pop(), rank


def _stored(value: ir.Value) -> ir.TensorProtocol | None:
    node = value.producer()
    if node is not None and (node.domain, node.op_type) == ("", "Constant"):
        return node.attributes.get_tensor("value")
    return value.const_value


def shaping_values(graph: ir.Graph) -> set[ir.Value]:
    """The values from which shapes, axes and bounds are computed."""
    found: set[ir.Value] = set()
    for node in reversed(list(graph.all_nodes())):
        slots = (1,) if node.op_type.startswith("Reduce") else _SHAPING.get(node.op_type, ())
        is_shaping = not found.isdisjoint(node.outputs) and node.op_type not in ("Shape", "Size")
        found.update(x for i, x in enumerate(node.inputs) if x and (is_shaping or i in slots))
    return found
