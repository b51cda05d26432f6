"""The nodes of the user's file that read a stored tensor, and the layers that they form."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnx_ops.graph.schemas import ONE_TO_ONE
from onnx_ops.graph.weights.origin import Split

NORMS = frozenset(
    "BatchNormalization InstanceNormalization GroupNormalization LayerNormalization "
    "RMSNormalization SimplifiedLayerNormalization".split()
)
RECURRENT = frozenset(["RNN", "GRU", "LSTM"])
WITH_BIAS = frozenset(["Conv", "ConvTranspose", "Gemm", "FusedConv", "FusedGemm"])
_CARRIERS = ONE_TO_ONE | {"QuantizeLinear", "DequantizeLinear"}
# PyTorch's name for what each input holds.
_ATTRIBUTES = {
    (op_type, index): attribute
    for op_types, attributes in [
        (NORMS | WITH_BIAS, {1: "weight", 2: "bias"}),
        (["BatchNormalization"], {3: "running_mean", 4: "running_var"}),
        (["MatMul", "FusedMatMul", "PRelu", "MatMulInteger", "ConvInteger"], {1: "weight"}),
        (["MatMulBnb4", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"], {1: "weight"}),
        (["MatMulNBits"], {1: "weight", 5: "bias"}),
        (["QLinearMatMul"], {3: "weight"}),
        (["QLinearConv"], {3: "weight", 8: "bias"}),
        (["QGemm"], {3: "weight", 6: "bias"}),
        (["Gather", "GatherBlockQuantized"], {0: "weight"}),
    ]
    for op_type in op_types
    for index, attribute in attributes.items()
}


class Reader(NamedTuple):
    """A node, and the position of one of its inputs."""

    node: ir.Node
    idx: int


def readers_of(value: ir.Value) -> list[Reader]:
    return [Reader(*use) for use in value.uses()]


@dataclass(eq=False)
class Stored:
    """One tensor of the framework's model. The file holds it in `value`, perhaps with equal ones.

    If `value` is another's, `split` says how to give it its own. `doubt` is what stays open.
    """

    name: str
    value: ir.Value
    readers: list[Reader]
    split: Split | None = None
    doubt: str | None = None


def consumers(readers: Iterable[Reader]) -> Iterator[Reader]:
    """`readers`, or those behind them where they only reshape, cast or dequantise the tensor."""
    pending = list(readers)[::-1]
    while pending:
        reader = pending.pop()
        if reader.idx == 0 and reader.node.op_type in _CARRIERS:
            pending += readers_of(reader.node.outputs[0])[::-1]
        else:
            yield reader


def attribute_of(reader: Reader) -> str | None:
    """What PyTorch calls the tensor that a layer reads there, such as `weight`."""
    if reader.node.op_type == "Add" and kernel_of(reader) is not None:
        return "bias"
    return _ATTRIBUTES.get((reader.node.op_type, reader.idx))


def kernel_of(reader: Reader) -> ir.Value | None:
    """The weight of the layer, if `reader` reads a bias."""
    node, index = reader
    if node.op_type in WITH_BIAS and index == 2:
        return node.inputs[1]
    if node.op_type == "Add" and len(node.inputs) == 2 and (other := node.inputs[1 - index]):
        product = other.producer()
        if product is not None and product.op_type == "MatMul":
            return product.inputs[1]
    return None


def bias_of(reader: Reader) -> Reader | None:
    """Where the layer reads its bias, if `reader` reads its weight."""
    node, index = reader
    if index == 1 and node.op_type in WITH_BIAS and len(node.inputs) > 2 and node.inputs[2]:
        return Reader(node, 2)
    if index == 1 and node.op_type == "MatMul" and len(uses := readers_of(node.outputs[0])) == 1:
        add, position = uses[0]
        return Reader(add, 1 - position) if add.op_type == "Add" else None
    return None
