"""Tell a model's trainable weights from its other stored tensors, and resolve `wrt`.

ONNX does not mark weights, so the evidence is a tensor's role, its name and its values.
"""

import re
import warnings
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np
import onnx_ir as ir

import onnx_ops.ops  # noqa: F401  (with their rules registered, our operators stay single nodes)
from onnx_ops.autodiff.manifest import METADATA_KEY
from onnx_ops.errors import InputError, suggest
from onnx_ops.graph.builder import Tensor
from onnx_ops.graph.files.models import ModelLike
from onnx_ops.graph.nodes import ancestors
from onnx_ops.graph.reading.importer import Imported, import_model
from onnx_ops.training.weights.torch_records import origins
from onnx_ops.training.weights.uses import Use, find_uses, upstream

Patterns = str | Sequence[str] | None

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


def parameters(model: ModelLike) -> dict[str, tuple[int, ...]]:
    """The shape of each trainable weight, by name."""
    imported = import_model(model)
    weights = {name: imported.tensors[name].data for name in weight_names(imported)}
    return {name: tuple(data.shape.numpy()) for name, data in weights.items() if data is not None}


def weight_names(model: Imported, also_from: Iterable[Tensor] = ()) -> list[str]:
    """The weights behind the model's outputs and behind `also_from`, in the file's order."""
    outputs = [*model.outputs.values(), *also_from]
    if not any(tensor.is_float for tensor in model.outputs.values()):
        # A model that returns only class ids still has weights, behind its last ArgMax.
        outputs += [x for node in ancestors(outputs) if "Arg" in node.op_type for x in node.sources]
    uses, reached = find_uses(outputs), upstream(outputs, through_settings=False)
    stored = [name for name in model.stored if model.tensors[name].is_float]
    candidates = [name for name in stored if model.tensors[name] in reached]
    constants = {name for name in candidates if model.stored[name].producer() is not None}
    if len(constants) < len(candidates):
        # An exporter that stores weights as initializers uses Constant nodes for literals.
        candidates = [n for n in candidates if n not in constants or not _MADE_UP.search(n)]
    recorded = origins(model.source.graph)
    # These producers make up the name of each literal, so any other name is a parameter's.
    names_literals = (model.source.producer_name == "pytorch" and not recorded) or (
        model.source.producer_name == "onnx_ops" and METADATA_KEY not in model.source.metadata_props
    )

    def is_weight(name: str) -> bool:
        tensor, kinds = model.tensors[name], recorded.get(name)
        if tensor.data is None or tensor.data.size == 0 or Use.STATISTIC in uses[tensor]:
            return False
        if kinds is not None and (kinds or Use.KERNEL not in uses[tensor]):
            return "PARAMETER" in kinds
        return _looks_learnt(name, tensor.data, uses[tensor], names_literals)

    return list(filter(is_weight, candidates))


def _looks_learnt(name: str, data: ir.TensorProtocol, uses: set[Use], trust_name: bool) -> bool:
    if Use.KERNEL in uses:
        return True
    if _NOT_LEARNT.search(name):
        return False
    values = np.unique(data.numpy().reshape(-1)[:_SAMPLE_SIZE].astype(np.float64)).tolist()
    is_matrix = sum(size > 1 for size in data.shape.numpy()) > 1
    is_mask = values[0] <= _MASKING_VALUE or (values == [0, 1] and is_matrix)
    if is_mask or (values == [0] and Use.STATE in uses):
        return False
    if _MADE_UP.search(name):
        return data.size > 1 and values not in ([0], [1])
    return data.size > 1 or Use.AFFINE in uses or trust_name or bool(_LEARNT.search(name))


def select(
    model: Imported, wrt: Patterns, of: Tensor, *, stored_only: bool = False
) -> dict[str, Tensor]:
    """The tensors that `wrt` names, or all weights.

    An exact name wins. A pattern picks weights; only if it matches none does it pick inputs,
    then intermediate tensors, then other stored tensors.
    """
    weights = weight_names(model, [of])
    if wrt is None:
        if not weights:
            raise InputError(
                "found no floating-point weights in the model",
                remedy="Name tensors in `wrt`; if the model is quantised, use its float original",
            )
        return {name: model.tensors[name] for name in weights}
    patterns = [wrt] if isinstance(wrt, str) else list(wrt)
    if not patterns:
        raise InputError("`wrt` is empty", remedy="Leave it out to take all weights")
    floats = [name for name, tensor in model.tensors.items() if tensor.is_float]
    inputs = [name for name in floats if model.tensors[name].node is None]
    tiers = [
        weights,
        [] if stored_only else [name for name in inputs if name not in model.stored],
        [] if stored_only else [name for name in floats if model.tensors[name].node is not None],
        [name for name in floats if name in model.stored],
    ]
    names = [name for pattern in patterns for name in _matches(model, pattern, tiers)]
    if stored_only and (others := [name for name in names if name not in model.stored]):
        raise InputError(f"{others[0]!r} is not stored in the model, so it cannot be trained")
    reached = upstream([of])
    if idle := [n for n in patterns if n in model.tensors and model.tensors[n] not in reached]:
        listed = ", ".join(map(repr, idle))
        warnings.warn(f"no gradient reaches {listed}: it is always zero there", stacklevel=4)
    return {name: model.tensors[name] for name in names}


def _matches(model: Imported, pattern: str, tiers: Sequence[Sequence[str]]) -> list[str]:
    if not isinstance(pattern, str):
        raise InputError(f"`wrt` takes names and patterns, not {pattern!r}")
    if (tensor := model.tensors.get(pattern)) is not None:
        if tensor.facts.dtype is not None and not tensor.is_float:
            raise InputError(f"{pattern!r} holds {tensor.dtype}, so it has no gradient")
        return [pattern]
    for tier in tiers:
        if found := [name for name in tier if fnmatchcase(name, pattern)]:
            return found
    names = [name for tier in tiers for name in tier]
    stem = pattern.strip("*")
    loose = f"*{stem}*" if any(stem in name for name in tiers[0]) else None
    remedy = suggest(pattern, names) or (loose and f"Did you mean {loose!r}?")
    raise InputError(
        f"no floating-point tensor matches {pattern!r}",
        remedy=remedy or "`onnx-ops params` lists the weights",
    )
