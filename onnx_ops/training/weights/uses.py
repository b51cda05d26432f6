"""How a graph uses each tensor: as a layer's weight, as a setting, or not at all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum, auto

from onnx_ops.autodiff.registry import QUANTISERS, ZERO_GRADIENT
from onnx_ops.graph.builder import Tensor
from onnx_ops.graph.nodes import Node, ancestors


class Use(Enum):
    KERNEL = auto()  # the weight or bias of a layer
    AFFINE = auto()  # the scale or shift of a normalisation
    STATE = auto()  # where a recurrence starts
    STATISTIC = auto()
    SETTING = auto()  # a scale, bound, exponent or rate
    OPERAND = auto()  # anything else


def _table(*rows: tuple[str, Use, Iterable[int]]) -> dict[tuple[str, int], Use]:
    return {(name, i): role for names, role, slots in rows for name in names.split() for i in slots}


_USES = _table(
    ("MatMul Gemm Einsum", Use.KERNEL, [0, 1, 2]),
    ("Conv ConvTranspose PRelu", Use.KERNEL, [1, 2]),
    ("RNN GRU LSTM", Use.KERNEL, [1, 2, 3, 7]),
    ("RNN GRU LSTM", Use.STATE, [5, 6]),
    ("BatchNormalization InstanceNormalization GroupNormalization", Use.AFFINE, [1, 2]),
    ("LayerNormalization RMSNormalization", Use.AFFINE, [1, 2]),
    ("BatchNormalization", Use.STATISTIC, [3, 4]),
    ("Resize Clip Pow Dropout Pad RotaryEmbedding OneHot", Use.SETTING, [1, 2, 3]),
    ("CastLike RoiAlign MaxRoiPool Mod", Use.SETTING, [1]),
    ("QuantizeLinear DequantizeLinear", Use.SETTING, [1, 2]),
    ("QLinearConv QLinearMatMul", Use.SETTING, [1, 4, 6]),
    ("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss STFT", Use.SETTING, [2]),
    ("Range", Use.SETTING, [0, 1, 2]),
)
# Their result is their first input, rearranged, so it has the role that their result has.
_REARRANGING = frozenset(
    "Identity Cast CastLike Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice".split()
)


def _use(node: Node, index: int) -> Use:
    if node.op_type in ("Loop", "Scan"):
        is_state = index < len(node.inputs) - node.attrs.get("num_scan_inputs", 0)
        return Use.STATE if is_state else Use.OPERAND
    return _USES.get((node.op_type, index), Use.OPERAND)


def _with_nested(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        for body in node.bodies:
            yield from _with_nested(body.nodes)
        yield node


def find_uses(outputs: Iterable[Tensor]) -> dict[Tensor, set[Use]]:
    """Each role in which `outputs` use a tensor."""
    found: dict[Tensor, set[Use]] = defaultdict(set)
    for node in reversed(list(_with_nested(ancestors(outputs)))):
        for index, source in enumerate(node.inputs):
            if source is not None:
                inherits = index == 0 and node.op_type in _REARRANGING
                found[source] |= found[node.output] if inherits else {_use(node, index)}
    return found


def upstream(outputs: Iterable[Tensor], *, through_settings: bool = True) -> set[Tensor]:
    """The tensors with which `outputs` vary smoothly, or would but for a quantiser."""
    found: set[Tensor] = set()
    pending = list(outputs)
    while pending:
        tensor = pending.pop()
        if tensor in found:
            continue
        found.add(tensor)
        if (node := tensor.node) is None or not _passes_gradient(node, tensor):
            continue
        pending += [output for body in node.bodies for output in body.outputs]
        pending += [
            source
            for index, source in enumerate(node.inputs)
            if source is not None
            and (through_settings or _use(node, index) not in (Use.SETTING, Use.STATISTIC))
        ]
    return found


def _passes_gradient(node: Node, output: Tensor) -> bool:
    if (node.domain, node.op_type) in ZERO_GRADIENT:
        return False
    if output.is_float or output.facts.dtype is None:
        return True
    return node.op_type in QUANTISERS or node.op_type.endswith("Integer")
