"""Each decision on whether a stored tensor trains, for the user to check."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx_ops.graph.files.models import ModelLike
from onnx_ops.graph.nodes import Tensor, stored_shape
from onnx_ops.graph.reading.importer import import_model
from onnx_ops.training.weights.parameters import default_weights


class Decision(NamedTuple):
    name: str
    shape: tuple[int, ...]
    trains: bool
    reason: str
    aliases: tuple[str, ...] = ()


def decisions(model: ModelLike) -> list[Decision]:
    """One for each stored tensor that holds floats or a layer's quantised weight."""
    imported = import_model(model)
    weights = default_weights(imported)
    return [
        decision
        for name, tensor in imported.tensors.items()
        for decision in _decisions(name, tensor, name in weights)
    ]


def _decisions(name: str, tensor: Tensor, trains: bool) -> Iterator[Decision]:
    origin = tensor.origin
    if origin is None or not (tensor.is_float or origin.aliases):
        return
    shape, reason = stored_shape(tensor), origin.reason
    if origin.trains and not trains:
        reason = "no gradient of an output reaches it"
    elif origin.doubt:
        reason += f"; open: {origin.doubt}"
    if any(split.name == name for split in origin.splits):
        reason += "; the file stores it together with an equal tensor"
    yield Decision(name, shape, trains, reason, origin.aliases)
    for copy in origin.copies:
        size = shape[::-1] if copy.transposed else shape
        yield Decision(copy.place.name, size, False, f"it is a copy of {name!r}, and follows it")
