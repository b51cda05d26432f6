"""Read models, and write files atomically."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_ops.errors import InputError

ModelLike = str | os.PathLike[str] | onnx.ModelProto | ir.Model

# Protobuf stops at 2 GiB; this leaves room for the nodes.
MAX_EMBEDDED_BYTES = 2**31 - 2**27


def describe(model: ModelLike) -> str:
    """What a message calls the model."""
    return os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"


def load(model: ModelLike) -> ir.Model:
    """A private, topologically sorted copy. External data is read only when it is used."""
    if isinstance(model, ir.Model):
        loaded = model.clone()
    elif isinstance(model, onnx.ModelProto):
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        loaded = ir.from_proto(copy)
    else:
        loaded = ir.load(model, format="protobuf")
    loaded.graph.sort()
    for function in loaded.functions.values():
        function.sort()
    return loaded


def weight_bytes(model: ir.Model) -> int:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return sum(value.const_value.nbytes for value in values if value.const_value is not None)


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path of the same name. What is written there replaces `path` on success.

    Files written beside the scratch path, such as external data, move along with it.
    """
    target = Path(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
            yield Path(folder, target.name)
            for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == target.name):
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
                file.replace(target.parent / file.name)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error


def save(
    model: onnx.ModelProto | ir.Model, path: str | os.PathLike[str], *, external_data: bool = False
) -> None:
    """Write a model atomically. Weights past protobuf's limit go to `<path>.data`."""
    as_ir = ir.from_proto(model) if isinstance(model, onnx.ModelProto) else model
    with atomic_write(path) as scratch:
        if external_data or weight_bytes(as_ir) > MAX_EMBEDDED_BYTES:
            data = f"{scratch.name}.data"
            ir.save(as_ir, scratch, "protobuf", external_data=data, size_threshold_bytes=1024)
        else:
            scratch.write_bytes(to_proto(model).SerializeToString())


def to_proto(model: onnx.ModelProto | ir.Model) -> onnx.ModelProto:
    """A proto that holds all of its weights, also those that came from external data."""
    if isinstance(model, onnx.ModelProto):
        return model
    return ir.to_proto(ir.external_data.load_to_model(model.clone()))
