"""Write new weights into the user's model, and change nothing else."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

import numpy as np
import onnx

from onnx_ops.graph.files import snapshot
from onnx_ops.graph.files.models import FilePath, ModelLike
from onnx_ops.graph.files.wire import Stream
from onnx_ops.graph.nodes import Tensor
from onnx_ops.graph.reading.importer import import_loaded
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.training.weights.fingerprint import fingerprint

Holder = onnx.TensorProto | onnx.AttributeProto
# For stored tensors, what gives their new values.
NewValues = Mapping[Tensor, Callable[[], Array]]


class SourceModel:
    """The user's model, read once. `imported` is its graph, with `prefix` before every name."""

    def __init__(self, model: ModelLike, prefix: str = "") -> None:
        self._snapshot = snapshot.Snapshot(model)
        self.imported = import_loaded(self._snapshot.model, prefix)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.imported)

    def to_proto(self, values: NewValues) -> onnx.ModelProto:
        """The model, with those of `values` that are its own."""
        return snapshot.completed(*self._with(values))

    def write(self, values: NewValues, path: FilePath) -> None:
        """As `to_proto`, but to a file, and with one tensor in memory at a time."""
        snapshot.write(*self._with(values), path)

    def _with(self, values: NewValues) -> tuple[onnx.ModelProto, snapshot.Pending]:
        proto, pending = self._snapshot.proto()
        main, holders = {tensor.name for tensor in proto.graph.initializer}, defaultdict(list)
        for name, holder in _holders(proto.graph):
            holders[name].append(holder)
        for tensor in values.keys() & self.imported.tensors.values():
            assert tensor.origin is not None and tensor.data is not None
            place, value = tensor.origin.place, values[tensor]
            holder = holders[place.name][place.earlier]
            if isinstance(holder, onnx.AttributeProto):
                _write_numbers(holder, value())
                continue
            for stale in ("float_data", "double_data", "raw_data"):
                holder.ClearField(stale)
            if place.name in main and not place.earlier:
                pending[place.name] = Stream(tensor.data.nbytes, partial(_chunks, value))
            else:
                holder.raw_data = b"".join(_chunks(value))
        return proto, pending


def _holders(graph: onnx.GraphProto) -> Iterator[tuple[str, Holder]]:
    """What holds each stored value, in the order in which a `Place` counts them."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        for attr in node.attribute:
            if node.op_type == "Constant":
                yield node.output[0], attr.t if attr.name == "value" else attr
            elif attr.HasField("g"):
                yield from _holders(attr.g)


def _chunks(value: Callable[[], Array]) -> list[memoryview]:
    array = value()
    return [np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view("u1").data]


def _write_numbers(holder: onnx.AttributeProto, value: Array) -> None:
    if holder.name == "value_float":
        holder.f = value.item()
    else:
        holder.floats[:] = value.tolist()
