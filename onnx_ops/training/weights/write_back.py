"""Write new weights into the user's model, and change nothing else."""

import hashlib
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx.external_data_helper import load_external_data_for_model

from onnx_ops.graph.files.models import ModelLike
from onnx_ops.graph.files.stored_data import stored_tensors
from onnx_ops.graph.reading.importer import Imported
from onnx_ops.graph.shapes.tensor_info import Array

Holder = onnx.TensorProto | onnx.AttributeProto


class SourceModel:
    """The user's model. It waits in a temporary file, so that it costs no memory."""

    def __init__(self, model: ModelLike, imported: Imported, changing: Iterable[str]) -> None:
        if isinstance(model, ir.Model):
            proto = ir.to_proto(model)
        elif isinstance(model, onnx.ModelProto):
            proto = model
        else:
            proto = onnx.load(model, "protobuf", load_external_data=False)
        external = (x for x in stored_tensors(imported.source) if isinstance(x, ir.ExternalTensor))
        self._folder = next((str(x.base_dir) for x in external), "")
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.write(proto.SerializeToString())
        # Subgraphs may repeat a name, so a weight is its name and a count among those of that name.
        namesakes = defaultdict(list)
        for value in _stored_values(imported.source.graph):
            namesakes[value.name].append(value)
        values = {name: imported.stored[name] for name in changing}
        self._places = {n: (str(v.name), namesakes[v.name].index(v)) for n, v in values.items()}

    def _read(self) -> onnx.ModelProto:
        self._file.seek(0)
        return onnx.load_model_from_string(self._file.read())

    def lazily(self) -> ir.Model:
        """The model, with its external data left on disk."""
        model = ir.from_proto(self._read())
        ir.external_data.set_base_dir(model.graph, self._folder)
        return model

    def with_weights(self, value_of: Callable[[str], Array]) -> onnx.ModelProto:
        proto = self._read()
        holders = defaultdict(list)
        for name, holder in _holders(proto.graph):
            holders[name].append(holder)
        for name, (stored_as, index) in self._places.items():
            _write(holders[stored_as][index], value_of(name))
        load_external_data_for_model(proto, self._folder)
        return proto


def fingerprint(model: Imported) -> str:
    """A hash of the nodes and the stored values, whichever way the file stores them."""
    digest = hashlib.sha256()
    for node in model.source.graph.all_nodes():
        names = [value and value.name for value in (*node.inputs, *node.outputs)]
        plain = [str(a) for a in node.attributes.values() if a.type.name not in ("GRAPH", "TENSOR")]
        digest.update(repr((node.op_type, names, plain)).encode())
    for name, value in sorted(model.stored.items()):
        digest.update(name.encode())
        if (
            data := ir.convenience.get_const_tensor(value)
        ) is not None and not data.dtype.is_string():
            digest.update(data.tobytes())
    return digest.hexdigest()


def _stored_values(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.initializers.values()
    for node in graph:
        if node.op_type == "Constant":
            yield node.outputs[0]
        for attr in node.attributes.values():
            if attr.type == ir.AttributeType.GRAPH:
                yield from _stored_values(attr.as_graph())


def _holders(graph: onnx.GraphProto) -> Iterator[tuple[str, Holder]]:
    """What holds each value of `_stored_values`, in the same order."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        for attr in node.attribute:
            if node.op_type == "Constant":
                yield node.output[0], attr.t if attr.name == "value" else attr
            elif attr.HasField("g"):
                yield from _holders(attr.g)


def _write(holder: Holder, value: Array) -> None:
    if isinstance(holder, onnx.AttributeProto):
        if holder.name == "value_float":
            holder.f = value.item()
        else:
            holder.floats[:] = value.tolist()
        return
    for stale in ("float_data", "double_data", "external_data", "data_location"):
        holder.ClearField(stale)
    holder.raw_data = np.asarray(value, value.dtype.newbyteorder("<")).tobytes()
