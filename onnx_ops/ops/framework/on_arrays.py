"""An operator called on NumPy arrays: it runs at once, behind the same guards as in a file."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx_ops import graph
from onnx_ops.errors import InputError
from onnx_ops.graph.nodes import Tensor
from onnx_ops.graph.scopes import MAIN, current_scope
from onnx_ops.graph.shapes.tensor_info import Array, DType
from onnx_ops.ops.framework.signature import VALUE_TYPES

if TYPE_CHECKING:
    from onnx_ops.ops.framework.definition import Operator

_FATAL_ONLY = 4


class Computed(np.ndarray[Any, np.dtype[Any]]):
    """A result on arrays. Code that builds a graph may still use it as the tensor of its values."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (hasattr(Tensor, name) or name == "facts"):
            raise AttributeError(f"an array has no attribute {name!r}")
        return getattr(graph.constant(np.asarray(self)), name)

    def __getitem__(self, index: Any) -> Any:
        parts, array = index if isinstance(index, tuple) else (index,), np.asarray(self)
        ends = (y for x in parts for y in ((x.start, x.stop) if isinstance(x, slice) else (x,)))
        in_graph = any(isinstance(x, Tensor) for x in ends)
        return graph.constant(array)[index] if in_graph else super().__getitem__(index)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if array.ndim == 0 else array.view(Computed)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def are_arrays(inputs: Iterable[Any]) -> bool:
    """Whether a call asks for numbers. Inside a branch, a loop or a function, it adds a node."""
    kinds = [type(x) for x in inputs]
    has_array, has_tensor = (any(issubclass(k, t) for k in kinds) for t in (np.ndarray, Tensor))
    return has_array and not has_tensor and current_scope.get() is MAIN


def evaluate(
    operator: Operator[Any], inputs: Mapping[str, Any], attrs: Mapping[str, Any], impl: str | None
) -> dict[str, Array]:
    """The outputs by name: from the operator's graph, or else from its NumPy function."""
    attrs = operator.check_attrs(attrs)
    with operator.blamed():
        by_graph = operator.check_impl(impl) == "graph"
        arrays = _typed(operator, operator.given(inputs))
        signature = tuple((name, x.dtype, x.ndim) for name, x in arrays.items())
        hooks = (operator.body, *operator.guard_functions)
        session = _session(operator, signature, json.dumps(attrs), by_graph, hooks)
        try:
            results = session.run(None, arrays)
        except Exception as error:  # onnxruntime's exceptions have no narrower base class
            guard = re.search(r"Name:'(?:\w+: )?(.*\s.*?)' Status Message", str(error))
            raise InputError(guard[1] if guard else f"onnxruntime fails: {error}") from None
    if not by_graph:
        results = operator.reference(dict(zip(arrays, results, strict=True)), **attrs).values()
    slots = operator.outputs_for(arrays)
    return {slot.name: x.view(Computed) for slot, x in zip(slots, results, strict=True)}


def _typed(operator: Operator[Any], inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Values are computed in the widest type among their arrays, and else in float32."""
    types = [
        x.dtype
        for slot in operator.values
        if isinstance(x := inputs.get(slot.name), np.ndarray) and x.dtype in VALUE_TYPES[slot.kind]
    ]
    dtype = np.result_type(*types) if types else np.dtype(np.float32)
    arrays = {}
    for slot in (slot for slot in operator.inputs if slot.name in inputs):
        try:
            array = np.asarray(inputs[slot.name])
        except ValueError as error:
            raise InputError(f"the rows of {slot.name} differ in length") from error
        if array.dtype.kind not in "fiub":
            raise InputError(f"{slot.name} must hold numbers, not {array.dtype}")
        with np.errstate(invalid="ignore"):
            arrays[slot.name] = cast = np.asarray(array, slot.dtype(dtype), order="C")
        if cast.dtype.kind != "f" and not np.array_equal(cast, array):
            raise InputError(f"{slot.name} has values that do not fit {cast.dtype}")
    return arrays


@lru_cache(maxsize=64)
def _session(
    operator: Operator[Any],
    signature: tuple[tuple[str, DType, int], ...],
    attrs: str,
    by_graph: bool,
    hooks: object,
) -> Any:
    """It gives the outputs, or else the checked inputs. `hooks` may change, so they are a key."""
    import onnxruntime as ort  # building a graph does not need it

    inputs = {name: graph.input(name, dtype, [None] * rank) for name, dtype, rank in signature}
    settings = operator.check_attrs({k: v for k, v in json.loads(attrs).items() if v is not None})
    if by_graph:
        results = operator.expand(inputs, settings, "graph")
    else:
        checked = operator.checked_inputs(inputs, settings)
        results = [checked[name] for name in inputs]
    outputs = {f"output {index}": x for index, x in enumerate(results)}
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # a cached pool of threads would not survive a fork
    options.log_severity_level = _FATAL_ONLY
    model = graph.build(list(inputs.values()), outputs).SerializeToString()
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
