"""Run a model once, on the user's inputs or on generated ones."""

import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnx_ops import runtime
from onnx_ops.errors import InputError, OnnxOpsError, suggest
from onnx_ops.graph.files.atomic import atomic_write
from onnx_ops.graph.files.models import FilePath, ModelLike, load
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.validation.inputs.cases import Inputs, given_cases
from onnx_ops.validation.inputs.generate import CannotGenerate, Generator
from onnx_ops.validation.inputs.sizes import Search
from onnx_ops.validation.model_under_test import Arrays, Case, ModelUnderTest, under_test
from onnx_ops.validation.process.sandbox import RunError
from onnx_ops.validation.process.worker import Target

_SECONDS_TO_TRY = 600


def run_model(
    model: ModelLike,
    inputs: FilePath | None,
    *,
    tensors: Sequence[str] = (),
    dims: Mapping[str, int] | None = None,
    provider: str = "cpu",
    threads: int | None = None,
    native: bool = True,
) -> Case:
    """The inputs, and the outputs on them. `tensors` are inner values to return as well."""
    loaded = load(model)
    added = _inner_values(loaded.graph, tensors)
    if inputs is None:
        with under_test(model, loaded, _SECONDS_TO_TRY) as tested:
            case = generated_case(tested, dims)
    else:
        case, *others = users_cases(inputs, loaded, dims)
        if others:
            raise InputError("it holds several sets of inputs", node=str(inputs), remedy="Name one")
    loaded.graph.outputs.extend(added)
    session = runtime.session(loaded if added else model, provider, threads, native=native)
    case.outputs = outputs_of(session, case.feeds, f"it does not run on {case.label}")
    return case


def outputs_of(session: ort.InferenceSession, feeds: Arrays, failure: str) -> Arrays:
    """The outputs by name. If onnxruntime fails, the error begins with `failure`."""
    try:
        results = session.run(None, feeds)
    except Exception as error:
        if isinstance(error, OnnxOpsError) or not runtime.is_onnxruntime_error(error):
            raise
        raise InputError(f"{failure}: {runtime.explain(error)}") from None
    return {y.name: result for y, result in zip(session.get_outputs(), results, strict=True)}


def users_cases(inputs: Inputs, model: ir.Model, dims: Mapping[str, int] | None) -> list[Case]:
    if dims:
        raise InputError("sizes can be chosen only for generated inputs")
    if not (cases := given_cases(inputs, model, ())):
        raise InputError("the list of inputs is empty")
    for doubt in (doubt for case in cases for doubt in case.doubts):
        warnings.warn(doubt, stacklevel=4)
    return cases


def generated_case(tested: ModelUnderTest, dims: Mapping[str, int] | None) -> Case:
    """Small inputs on which the model runs."""
    try:
        tested.box.open(Target(tested.path))
        case = Search(Generator(tested, dims or ()), dict(dims or {})).smallest()
    except CannotGenerate as error:
        raise InputError(error.cause, remedy="Supply inputs with --inputs") from None
    except RunError as error:
        raise InputError(error.cause, remedy=error.remedy) from None
    case.label = f"generated {case.label}"
    return case


def _inner_values(graph: ir.Graph, names: Sequence[str]) -> list[ir.Value]:
    made = {str(y.name): y for node in graph for y in node.outputs if y.name}
    for name in names:
        if name not in made:
            raise InputError(f"no node makes a tensor {name!r}", remedy=suggest(name, made))
    return [made[name] for name in dict.fromkeys(names) if not made[name].is_graph_output()]


def plain_arrays(outputs: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """Each output as arrays that need no pickle.

    A sequence's items are `<name>/0` and so on. Maps, such as ZipMap's, become a row each, with
    their keys in `<name>/keys`.
    """
    for name, value in outputs.items():
        maps = [value] if isinstance(value, dict) else value
        if isinstance(maps, list) and maps and isinstance(maps[0], dict):
            yield name, np.array([[row[key] for key in maps[0]] for row in maps])
            yield f"{name}/keys", np.array(list(maps[0]))
        elif isinstance(value, list):
            yield from plain_arrays({f"{name}/{i}": item for i, item in enumerate(value)})
        elif value is not None:
            yield name, value.astype(str) if value.dtype == object else value


def write_npz(arrays: Mapping[str, Array], path: FilePath) -> None:
    """As `numpy.savez`, which takes neither the name `file` nor a path of another suffix."""
    with atomic_write(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
