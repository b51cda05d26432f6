"""Tell a model's trainable weights from its other stored tensors, and resolve `wrt`.

ONNX does not mark weights, so the evidence is a tensor's role, its name and its values.
"""

import re
import warnings
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from onnx_ops.autodiff.manifest import METADATA_KEY
from onnx_ops.errors import InputError, suggest
from onnx_ops.graph.builder import Tensor
from onnx_ops.graph.files import ModelLike
from onnx_ops.graph.importer import Imported, import_model
from onnx_ops.graph.nodes import ancestors
from onnx_ops.training.roles import Role, roles, upstream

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
_TORCH_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
# Added before a softmax, this gives a probability of 0. No trained weight comes near it.
_MASKING_VALUE = -1e4
_SAMPLE_SIZE = 65536


def parameters(model: ModelLike) -> dict[str, tuple[int, ...]]:
    """The shape of each trainable weight, by name."""
    imported = import_model(model)
    return {name: static_shape(imported.tensors[name]) for name in weight_names(imported)}


def static_shape(weight: Tensor) -> tuple[int, ...]:
    assert weight.data is not None
    return tuple(weight.data.shape.numpy())


def weight_names(model: Imported, also_from: Iterable[Tensor] = ()) -> list[str]:
    """The weights behind the model's outputs and behind `also_from`, in the file's order."""
    outputs = [*model.outputs.values(), *also_from]
    if not any(tensor.is_float for tensor in model.outputs.values()):
        # A model that returns only class ids still has weights, behind its last ArgMax.
        outputs += [x for node in ancestors(outputs) if "Arg" in node.op_type for x in node.sources]
    uses, reached = roles(outputs), upstream(outputs, through_settings=False)
    stored = [name for name in model.stored if model.tensors[name].is_float]
    candidates = [name for name in stored if model.tensors[name] in reached]
    constants = {name for name in candidates if model.stored[name].producer() is not None}
    if len(constants) < len(candidates):
        # An exporter that stores weights as initializers uses Constant nodes for literals.
        candidates = [n for n in candidates if n not in constants or not _MADE_UP.search(n)]
    return [name for name in candidates if _is_weight(model, name, uses[model.tensors[name]])]


def _is_weight(model: Imported, name: str, uses: set[Role]) -> bool:
    data = model.tensors[name].data
    if data is None or data.size == 0 or Role.STATISTIC in uses:
        return False
    if (kind := model.stored[name].metadata_props.get(_TORCH_KIND)) is not None:
        return kind == "PARAMETER"
    if Role.KERNEL in uses and _LEARNT.search(name):
        return True
    if _NOT_LEARNT.search(name):
        return False
    if Role.KERNEL in uses:
        return True
    values = np.unique(data.numpy().reshape(-1)[:_SAMPLE_SIZE].astype(np.float64))
    if values[0] <= _MASKING_VALUE or (values.tolist() == [0, 1] and len(data.shape) > 1):
        return False
    if values.tolist() == [0] and Role.STATE in uses:
        return False
    if len(values) > 1:
        return True
    if _MADE_UP.search(name):
        return False
    return data.size > 1 or Role.AFFINE in uses or _is_learnt_scalar(model, name)


def _is_learnt_scalar(model: Imported, name: str) -> bool:
    """These producers make up the names of all literals, so any other name is a parameter's."""
    source = model.source
    ours = source.producer_name == "onnx_ops" and METADATA_KEY not in source.metadata_props
    recorded = any(_TORCH_KIND in value.metadata_props for value in model.stored.values())
    return (
        ours or (source.producer_name == "pytorch" and not recorded) or bool(_LEARNT.search(name))
    )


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
