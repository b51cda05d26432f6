"""The nodes that WebGPU would accept, but that it gets wrong or that are better on the CPU."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from onnx_ops.graph.nodes import Node, Tensor, with_nested
from onnx_ops.graph.schemas import MICROSOFT

# From this many elements in a weight on, a step of a loop is taken to be worth a round trip.
_LARGE_WEIGHT = 2**20
_PLAIN_ACTIVATIONS = frozenset(["Sigmoid", "Tanh", "Relu"])


def index_arithmetic(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes that compute with shapes and labels alone, and that WebGPU might take.

    It has kernels for bool and int32 but hardly any for int64, so it would send such values back
    and forth, with a wait for the device each time.
    """
    on_host: set[Tensor] = set()
    for node in nodes:
        if node.op_type == "Shape":
            on_host.add(node.output)
        elif (
            not node.bodies
            and all(x in on_host or (x.node is None and _is_index(x)) for x in node.sources)
            and all(map(_is_index, node.outputs))
        ):
            on_host.update(node.outputs)
            if any(x.dtype != np.int64 for x in (*node.operands, *node.outputs)):
                yield node


def _is_index(x: Tensor) -> bool:
    return x.facts.dtype is not None and x.dtype in (np.bool_, np.int32, np.int64)


def needs_cpu(node: Node) -> bool:
    """For a loop, the answer holds for all the nodes of its body."""
    match node.op_type if node.domain in ("", MICROSOFT) else "":
        case "Scan" | "Loop":
            return not any(map(_is_heavy, with_nested(node.bodies[0].nodes)))
        case "MaxPool" | "AveragePool" | "LpPool":
            is_irregular = node.attr("ceil_mode") or max(node.attr("dilations") or [1]) > 1
            return len(node.outputs) > 1 or (node.attr("auto_pad") != "NOTSET" and is_irregular)
        case "SimplifiedLayerNormalization":
            return len(node.outputs) > 1
        case "Conv":
            return _is_volume(node.input) and node.attr("group") > 1
        case "ConvTranspose":
            return _is_volume(node.input)
        case "Resize":
            return bool(node.attr("antialias")) or _resizes_unusually(node)
        case "Pad" if node.attr("mode") == "wrap":  # it would wrap before it crops
            return (pads := node.operands[1].constant) is None or bool((pads < 0).any())
        case "DFT":
            return bool(node.attr("inverse") and node.attr("onesided"))
        case "FusedConv":  # it would ignore the summand
            return node.optional(3) is not None
        case "GatherBlockQuantized":  # it refuses packed zero points
            return node.optional(3) is not None
        case "MultiHeadAttention":  # it has no padding mask
            return node.optional(4) is not None
        case "BatchNormalization":
            return bool(node.attr("training_mode"))
        case "GRU" | "LSTM":
            is_plain = _PLAIN_ACTIVATIONS.issuperset(node.attr("activations", ()))
            return not is_plain or "clip" in node.attrs
        case "Einsum":  # its form on the device needs the ranks
            return any(x.facts.shape is None for x in node.operands)
        case "ReduceL1" | "ReduceL2" | "ReduceSumSquare" | "ReduceLogSum":
            return bool(node.attr("noop_with_empty_axes"))  # it would return its input
    return False


def _resizes_unusually(node: Node) -> bool:
    """The kernel blends only the last axes, and does not copy an input whose shape stays."""
    before, after = node.input.facts.shape, node.output.facts.shape
    if before is None or after is None:
        return True
    if node.attr("mode") != "nearest" and len(before) > 3 and before[:2] != after[:2]:
        return True
    if (scales := node.optional(2)) is None or scales.facts.shape == (0,):
        return False
    return scales.constant is None or bool((scales.constant // 1 == 1).all())


def _is_volume(x: Tensor) -> bool:
    return x.facts.shape is not None and x.rank > 4


def _is_heavy(node: Node) -> bool:
    """The CPU drives a loop, and waits for the device in each step that has work there."""
    is_product = node.op_type in ("MatMul", "Gemm")
    return node.op_type == "Conv" or (is_product and any(map(_is_large, node.operands)))


def _is_large(x: Tensor) -> bool:
    return math.prod(n for n in x.facts.shape or () if isinstance(n, int)) >= _LARGE_WEIGHT
