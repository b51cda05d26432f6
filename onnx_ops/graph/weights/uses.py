"""How a graph uses each tensor: as a layer's weight, as a setting, or not at all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum, auto

from onnx_ops.graph.activity import useful_tensors
from onnx_ops.graph.nodes import Node, Tensor, ancestors, made_since, next_serial, with_nested
from onnx_ops.graph.reading import fused
from onnx_ops.graph.schemas import REARRANGING
from onnx_ops.graph.scopes import current_scope, setting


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


def _use(node: Node, index: int) -> Use:
    if node.op_type in ("Loop", "Scan"):
        is_state = index < len(node.inputs) - node.attrs.get("num_scan_inputs", 0)
        return Use.STATE if is_state else Use.OPERAND
    return _USES.get((node.op_type, index), Use.OPERAND)


def find_uses(outputs: Iterable[Tensor]) -> dict[Tensor, set[Use]]:
    """Each way in which `outputs` use a tensor."""
    found: dict[Tensor, set[Use]] = defaultdict(set)
    for node in reversed(list(_unfused(with_nested(ancestors(outputs))))):
        for index, source in enumerate(node.inputs):
            if source is not None:
                inherits = index == 0 and node.op_type in REARRANGING
                found[source] |= found[node.output] if inherits else {_use(node, index)}
    return found


def _unfused(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        with setting(current_scope, node.scope):
            since, restated = next_serial(), fused.lower(node, len(node.outputs))
        yield from [node] if restated is None else made_since(restated, since)


def learnt_by(outputs: Iterable[Tensor]) -> set[Tensor]:
    """The tensors that `outputs` vary smoothly with, other than as a setting or a statistic."""
    return useful_tensors(outputs, lambda *slot: _use(*slot) not in (Use.SETTING, Use.STATISTIC))
