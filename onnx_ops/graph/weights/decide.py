"""Tell a model's trainable weights from its other stored tensors, and say why.

ONNX does not mark weights, so the evidence is a tensor's use, its name and its values.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_ops.graph.files.stored_data import place_of
from onnx_ops.graph.nodes import Tensor
from onnx_ops.graph.reading.imported import Imported
from onnx_ops.graph.weights.origin import Origin
from onnx_ops.graph.weights.torch_records import origins
from onnx_ops.graph.weights.uses import Use, find_uses

# Names that an exporter made up, for a literal or for a weight that it folded.
_MADE_UP = re.compile(
    r"^\d+$|^p2o\.|^ConstantFolding/"
    r"|(^|[/.])(val_\d|literal(_\d+)?$|_?const(ant)?($|[_.:\d])|onnx::|scalar_tensor|lifted_)",
    re.IGNORECASE,
)
_NOT_LEARNT = re.compile(
    r"(^|[/._])(mean|var|variance|std|eps|epsilon|mask|pe|inv_freq|(cos|sin)(_cached?)?"
    r"|ones?|zeros?)([_:]\d+)?$",
    re.IGNORECASE,
)
_LEARNT = re.compile(
    r"(^|[/._])(w|b|weight|kernel|bias|gamma|beta|gain)(_?\d+)?$|^\w+(\.\w+)*\.[a-z]\w*$",
    re.IGNORECASE,
)
# Added before a softmax, this gives a probability of 0. No trained weight comes near it.
_MASKING_VALUE = -1e4
_SAMPLE_SIZE = 65536


Verdict = tuple[bool, str]


def with_origins(model: Imported) -> Imported:
    """A model that was just read, with an origin on each of its stored tensors."""
    stored = {name: (model.tensors[name], value) for name, value in model.stored.items()}
    for name, origin in _decide(model.source, stored, model.everything).items():
        aliases = tuple(model.prefix + alias for alias in origin.aliases)
        model.tensors[name].origin = replace(origin, aliases=aliases)
    return model


def _decide(
    source: ir.Model, stored: Mapping[str, tuple[Tensor, ir.Value]], outputs: Sequence[Tensor]
) -> dict[str, Origin]:
    """The origin of each of `stored`, which `outputs` were computed from."""
    uses, recorded = find_uses(outputs), origins(source.graph)
    ours = {name: Origin.read(v.metadata_props, place_of(v)) for name, (_, v) in stored.items()}
    has_records = any(ours.values())
    has_initializers = any(
        tensor.is_float and uses[tensor] - {Use.SETTING, Use.STATISTIC} and value.producer() is None
        for tensor, value in stored.values()
    )
    # These producers make up the name of each literal, so any other name is a parameter's.
    names_literals = (source.producer_name == "pytorch" and not recorded) or (
        source.producer_name == "onnx_ops" and "onnx_ops.gradient" not in source.metadata_props
    )

    def verdict(name: str, tensor: Tensor, value: ir.Value) -> Verdict:
        if not tensor.is_float or tensor.data is None or tensor.data.size == 0:
            return False, "it holds no floating-point numbers"
        if has_records and re.fullmatch(r"literal(_\d+)?", name):
            return False, "it is a literal"
        if has_initializers and value.producer() is not None and _MADE_UP.search(name):
            return False, "it is a Constant node in a file whose weights are initializers"
        if Use.STATISTIC in uses[tensor]:
            return False, "it is a BatchNorm statistic"
        kinds = recorded.get(name)
        if kinds is not None and (kinds or Use.KERNEL not in uses[tensor]):
            trains = "PARAMETER" in kinds
            return trains, f"PyTorch's record says that it is {'' if trains else 'not '}a parameter"
        return _by_appearance(name, tensor.data, uses[tensor], names_literals)

    return {
        name: ours[name] or Origin(*verdict(name, tensor, value), place_of(value))
        for name, (tensor, value) in stored.items()
    }


def _by_appearance(name: str, data: ir.TensorProtocol, uses: set[Use], trust_name: bool) -> Verdict:
    if Use.KERNEL in uses:
        return True, "it is a layer's weight or bias"
    if _NOT_LEARNT.search(name):
        return False, "it is named like a statistic or a fixed table"
    values = np.unique(data.numpy().reshape(-1)[:_SAMPLE_SIZE].astype(np.float64)).tolist()
    is_matrix = sum(size > 1 for size in data.shape.numpy()) > 1
    if values[0] <= _MASKING_VALUE or (values == [0, 1] and is_matrix):
        return False, "it holds a mask"
    if values == [0] and Use.STATE in uses:
        return False, "it is an initial state of zeros"
    if _MADE_UP.search(name):
        trains = data.size > 1 and values not in ([0], [1])
    else:
        trains = data.size > 1 or Use.AFFINE in uses or trust_name or bool(_LEARNT.search(name))
    return trains, "its name and values are a weight's" if trains else "it is a literal"
