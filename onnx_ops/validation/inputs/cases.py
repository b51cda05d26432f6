"""Inputs that the user supplies: arrays, .npz files and ONNX's `test_data_set_N` folders."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnx_ops.errors import InputError, suggest
from onnx_ops.graph.files.arrays import conform, read_npz
from onnx_ops.graph.files.models import FilePath, naming
from onnx_ops.graph.files.stored_data import check_readable
from onnx_ops.validation.model_under_test import Arrays, Case

Source = Mapping[str, Any] | FilePath
Inputs = Source | Sequence[Source] | None


def given_cases(inputs: Inputs, model: ir.Model, made_up: Sequence[str]) -> list[Case]:
    """The inputs in `made_up` may be left out, and arrays that are no input are set aside."""
    if inputs is None:
        return []
    sources = inputs if isinstance(inputs, list | tuple) else [inputs]
    cases = [case for source in sources for case in _read(source, model.graph)]
    for case in cases:
        demanded = [x for x in model.graph.inputs if x.name in case.feeds or x.name not in made_up]
        _set_spare_aside(case, model.graph, demanded)
        case.feeds = conform(case.feeds, demanded, case.label)
    return cases


def _set_spare_aside(case: Case, graph: ir.Graph, demanded: Sequence[ir.Value]) -> None:
    """One that may be meant for a missing input stays, so that the refusal names it."""
    names = [str(x.name) for x in graph.inputs]
    unfed = [name for name in names if name not in case.feeds]
    missing = [x.name for x in demanded if x.name in unfed and x.const_value is None]
    spare = {name: suggest(str(name), unfed) for name in case.feeds if name not in names}
    is_hopeless = missing and len(spare) == len(case.feeds) and not any(spare.values())
    for name, remedy in spare.items():
        if not is_hopeless and not (missing and remedy):
            del case.feeds[name]
            case.spare.append(str(name))
            case.doubts += [f"{case.label}: {name!r} is no input. {remedy}"] * bool(remedy)


def _read(source: object, graph: ir.Graph) -> list[Case]:
    if isinstance(source, Mapping):
        return [Case("the given inputs", dict(source))]
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise InputError(f"`inputs` maps names to arrays, or is a file or a folder, not {kind}")
    path = Path(source)
    if not path.is_dir():
        return [Case(str(path), read_npz(path))]
    folders = sorted(path.glob("test_data_set_*"), key=lambda p: (len(p.name), p.name)) or [path]
    fed = [value for value in graph.inputs if value.const_value is None]
    fed += [value for value in graph.inputs if value.const_value is not None]
    if not any(folder / "input_0.pb" in folder.glob("*.pb") for folder in folders):
        raise InputError("it holds neither input_0.pb nor test_data_set_0", node=str(path))
    return [
        Case(str(f), _tensors(f, "input", fed), expected=_tensors(f, "output", graph.outputs))
        for f in folders
    ]


def _tensors(folder: Path, kind: str, values: Sequence[ir.Value]) -> Arrays:
    """Files go by their position, unless the tensor in one has the name of another value."""
    names, found = [str(value.name) for value in values], {}
    if (surplus := folder / f"{kind}_{len(values)}.pb").exists():
        raise InputError(f"the model has only {len(values)} {kind}s", node=str(surplus))
    for index, value in enumerate(values):
        if (file := folder / f"{kind}_{index}.pb").exists():
            with naming(str(file)):
                name, array = _parse(file, isinstance(value.type, ir.SequenceType))
            found[name if name in names else names[index]] = array
    return found


def _parse(file: Path, is_sequence: bool) -> tuple[str, Any]:
    check_readable(file)
    try:
        if is_sequence:
            sequence = onnx.SequenceProto.FromString(file.read_bytes())
            return sequence.name, onnx.numpy_helper.to_list(sequence)
        tensor = onnx.TensorProto.FromString(file.read_bytes())
        return tensor.name, onnx.numpy_helper.to_array(tensor, str(file.parent))
    except Exception as error:  # protobuf, onnx and NumPy each have their own
        raise InputError("it is not an ONNX tensor, or it is cut off") from error
