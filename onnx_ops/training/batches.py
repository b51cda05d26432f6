"""What a batch holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_ops.errors import InputError
from onnx_ops.graph.builder import Tensor
from onnx_ops.graph.files.arrays import conform
from onnx_ops.graph.files.models import ModelLike
from onnx_ops.graph.reading.importer import import_model
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.training.losses.named import Loss, attach_loss

Batch = Mapping[str, Any]

# Marks an input as one that may be left out.
_DEFAULT = ir.Tensor(np.zeros(1))


@dataclass(frozen=True)
class BatchFormat:
    """The arrays that a model and its loss take. `classes` is `None` if it is not fixed."""

    inputs: list[ir.Value]
    loss: Loss
    classes: int | None

    @staticmethod
    def of(model: ModelLike, loss: Loss, of: str | None) -> "BatchFormat":
        imported = import_model(model)
        objective = attach_loss(imported, loss, of)
        inputs = [declared(x) for x in (*imported.inputs, *objective.inputs)]
        return BatchFormat(inputs, loss, objective.classes)

    def check_labels(self, arrays: Mapping[str, Array]) -> None:
        """The graph checks them too, but only when their batch comes up, maybe hours later."""
        if self.classes is None:
            return
        labels, remedy = arrays["labels"], f"The classes are 0 to {self.classes - 1}"
        wrong = (labels < 0) | (labels >= self.classes)
        if self.loss.name == "ctc":
            lengths, blank = arrays["label_lengths"][:, None], self.loss.blank % self.classes
            if ((lengths < 0) | (lengths > labels.shape[1])).any():
                raise InputError(f"label_lengths must be from 0 to {labels.shape[1]}")
            wrong = (wrong | (labels == blank)) & (np.arange(labels.shape[1]) < lengths)
            remedy += f", and {blank} is the blank"
        else:
            wrong &= labels != self.loss.ignore_index
        if wrong.any():
            index = np.argwhere(wrong)[0].tolist()
            raise InputError(f"labels{index} is {labels[tuple(index)]}", remedy=remedy)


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
