"""What a batch holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_ops.errors import InputError
from onnx_ops.graph.arrays import conform
from onnx_ops.graph.builder import Tensor
from onnx_ops.graph.facts import Array
from onnx_ops.graph.files import ModelLike
from onnx_ops.graph.importer import import_model
from onnx_ops.training.losses import LossLike, attach_loss

Batch = Mapping[str, Any]

# Marks an input as one that may be left out.
_DEFAULT = ir.Tensor(np.zeros(1))


def declared_inputs(model: ModelLike, loss: LossLike, of: str | None) -> list[ir.Value]:
    """The arrays of a batch."""
    imported = import_model(model)
    return [declared(x) for x in (*imported.inputs, *attach_loss(imported, loss, of).inputs)]


def declared(x: Tensor) -> ir.Value:
    proto = onnx.helper.make_value_info(str(x.name), x.facts.type_proto())
    value = ir.serde.deserialize_value_info_proto(proto, None)
    value.const_value = None if x.data is None else _DEFAULT
    return value


def conformed(batch: Batch, inputs: Sequence[ir.Value], source: str) -> dict[str, Array]:
    """`batch` in the types of `inputs`. Targets of 0 and 1 may be integers or booleans."""
    if not isinstance(batch, Mapping):
        raise InputError(f"a batch is a dict of arrays, not a {type(batch).__name__}")
    arrays, targets = dict(batch), batch.get("targets")
    floats = any(x.name == "targets" and x.dtype and x.dtype.is_floating_point() for x in inputs)
    if floats and isinstance(targets, np.ndarray) and targets.dtype.kind in "iub":
        arrays["targets"] = targets.astype(np.float64)
    return {name: np.asarray(x, order="C") for name, x in conform(arrays, inputs, source).items()}
