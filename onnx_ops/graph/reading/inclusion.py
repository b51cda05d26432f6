"""A model as a part of a graph: its tensors by name, and the model again on other inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from onnx_ops.errors import GraphError, suggest
from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.control import conflict
from onnx_ops.graph.files.models import ModelLike, load
from onnx_ops.graph.helpers import checked_shape
from onnx_ops.graph.nodes import IncludedModel, Tensor, ancestors
from onnx_ops.graph.reading.imported import Imported
from onnx_ops.graph.reading.importer import OWN_DOMAIN, declared_facts, import_loaded
from onnx_ops.graph.shapes.symbols import Symbol
from onnx_ops.graph.shapes.tensor_info import TensorInfo
from onnx_ops.graph.substitute import substitute, transform


class UnknownTensorError(GraphError, KeyError):
    """A model has no tensor of the name that was looked up."""

    __str__ = GraphError.__str__  # KeyError would print the message's repr


class ModelTensors(dict[str, Tensor]):
    """One run of a model: a dict of its outputs, in which its other tensors can be looked up too.

    Those are its inputs, its inner values and its weights, by the names that the file gives them.
    """

    def __init__(
        self,
        model: Imported,
        copies: Mapping[Tensor, Tensor] | None = None,
        bound: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        self._model, self._copies, self._bound = model, copies or {}, bound or {}
        super().__init__({name: self._copies.get(x, x) for name, x in model.outputs.items()})

    @property
    def source(self) -> ir.Model:
        """The model as its file has it."""
        return self._model.source

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The model's own inputs, by name."""
        return _formals(self._model)

    def __missing__(self, name: str) -> Tensor:
        if (tensor := self._model.find(name)) is None:
            remedy = suggest(str(name), self._model.tensors)
            raise UnknownTensorError(f"the model has no tensor {name!r}", remedy=remedy)
        return self._copies.get(tensor, tensor)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._model.find(str(name)) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __call__(
        self, inputs: Mapping[str, Tensor] | None = None, /, **named: Tensor
    ) -> ModelTensors:
        """The model again, with the same weights, on other inputs. Those left out stay the same.

        Give them by keyword, or in the dict `inputs` if their names are no identifiers.
        """
        if not isinstance(inputs, Mapping | None):
            remedy = f"They are {', '.join(_formals(self._model))}"
            raise GraphError("a model takes its inputs by keyword, or in a dict", remedy=remedy)
        bound = {**self._bound, **_bound(self._model, {**(inputs or {}), **named})}
        tensors = self._model.everything
        copies = dict(zip(tensors, substitute(tensors, bound), strict=True))
        return ModelTensors(self._model, copies, bound)


def include(model: ModelLike, inputs: Mapping[str, Tensor], *, prefix: str = "") -> ModelTensors:
    """Use an existing model as a part of a graph, and get its tensors by name.

    `inputs` feeds it, by its inputs' names. `prefix` starts the names of its weights and inner
    values. Call the result to use the model once more with the same weights.
    """
    if not isinstance(inputs, Mapping):
        raise GraphError(f"`inputs` is a dict of tensors by the model's names, not {inputs!r}")
    graph = (source := load(model)).graph
    declared = {str(value.name): declared_facts(value) for value in graph.inputs}
    for name, tensor in inputs.items():
        _check_input(name, tensor, declared)
    if missing := [n for n in declared if n not in inputs and n not in graph.initializers]:
        raise GraphError(f"the model also needs the input {missing[0]!r}")
    facts = {name: _allowing(declared[name], tensor.facts) for name, tensor in inputs.items()}
    imported = import_loaded(source, prefix, facts)
    # Our own entries describe the whole file, and would be false of one that it is a part of.
    metadata = {
        k: v for k, v in source.metadata_props.items() if not k.startswith(f"{OWN_DOMAIN}.")
    }
    included = IncludedModel(prefix, metadata)
    for node in ancestors(imported.everything):
        node.included_from = included
    bound = {imported.tensors[name]: tensor for name, tensor in inputs.items()}
    return ModelTensors(imported, transform(imported.everything, bound).copies, bound)


def _check_input(name: str, tensor: Tensor, declared: Mapping[str, TensorInfo]) -> None:
    if name not in declared:
        raise GraphError(f"the model has no input {name!r}", remedy=suggest(name, declared))
    if not isinstance(tensor, Tensor):
        kind = type(tensor).__name__
        raise GraphError(f"{name!r} must be a tensor, not {kind}", remedy="Use graph.constant")
    wanted = declared[name]
    if wanted.dtype != tensor.dtype or conflict(wanted.shape, tensor.facts.shape):
        raise GraphError(f"the model takes {Tensor(wanted, name=name)}, not {tensor}")


def _allowing(declared: TensorInfo, given: TensorInfo) -> TensorInfo:
    """The type of an input in which a size is static only if both sides say so."""
    if given.shape is None:
        return replace(declared, shape=None)
    pairs = zip(declared.shape or [None] * len(given.shape), given.shape, strict=True)
    return replace(declared, shape=tuple(b if a == b else Symbol() for a, b in pairs))


def _formals(model: Imported) -> dict[str, Tensor]:
    return {str(x.name).removeprefix(model.prefix): x for x in model.inputs}


def _bound(model: Imported, inputs: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
    """What replaces each of the model's inputs. Static sizes are checked, if need be in a run."""
    formals = _formals(model)
    declared = {name: x.facts for name, x in formals.items()}
    bound = {}
    for name, tensor in inputs.items():
        _check_input(name, tensor, declared)
        wanted, given = declared[name].shape or (), tensor.facts.shape
        if any(isinstance(a, int) and (not given or a != given[i]) for i, a in enumerate(wanted)):
            dims = [a if isinstance(a, int) else None for a in wanted]
            sizes = vector(*(op.Shape(tensor)[i] if a is None else a for i, a in enumerate(dims)))
            known = given or [Symbol() for _ in dims]
            shape = tuple(b if a is None else a for a, b in zip(dims, known, strict=True))
            tensor = checked_shape(tensor, shape, sizes, f"the model takes {formals[name]}")
        bound[formals[name]] = tensor
    return bound
