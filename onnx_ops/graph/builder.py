"""What users build graphs with: inputs, weights, and `op` for any standard operator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from onnx_ops.errors import GraphError
from onnx_ops.graph.nodes import Operand, Size, Tensor, constant, standard_outputs
from onnx_ops.graph.shapes.symbols import Symbol
from onnx_ops.graph.shapes.tensor_info import TensorInfo


def weight(name: str, value: ArrayLike) -> Tensor:
    """A named, trainable initializer."""
    result = constant(value)
    result.name = name
    result.facts = replace(result.facts, known=None)  # training changes it
    return result


def input(name: str, dtype: DTypeLike, shape: Sequence[int | str | None]) -> Tensor:
    """A graph input. A string or `None` in `shape` is a dynamic axis."""
    if isinstance(shape, str) or any(isinstance(dim, int) and dim < 0 for dim in shape):
        raise GraphError(f"{shape!r} is not a shape", remedy='Write it like ["batch", 3]')
    dims = (Symbol(dim) if dim is None or isinstance(dim, str) else int(dim) for dim in shape)
    return Tensor(TensorInfo(np.dtype(dtype), tuple(dims)), name=name)


def vector(*sizes: Size) -> Tensor:
    """A 1-D int64 tensor, joined from integers, 0-D tensors and 1-D tensors."""
    return Tensor._vector(*sizes)


@dataclass(frozen=True)
class StandardOperator:
    """A standard operator: inputs by position, attributes by keyword."""

    op_type: str

    def __call__(self, *operands: Operand | None, **attrs: Any) -> Tensor:
        """The first output."""
        return self.all(*operands, **attrs)[0]

    def all(self, *operands: Operand | None, outputs: int = 0, **attrs: Any) -> list[Tensor]:
        """Every required output, or the first `outputs` of them."""
        return standard_outputs(self.op_type, operands, attrs, outputs)


class _Operators:
    """`op.Relu(x)`, `op.Conv(x, w, pads=[1, 1, 1, 1])`, `op.TopK.all(x, [3])`."""

    def __getattr__(self, op_type: str) -> StandardOperator:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return StandardOperator(op_type)


op = _Operators()
