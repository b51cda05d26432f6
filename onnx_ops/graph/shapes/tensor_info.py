"""What is known of a value before the graph runs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_ops.graph.shapes.symbols import Shape, Symbol

Array = NDArray[Any]
DType = np.dtype[Any]

# Shapes, axes and pads are far smaller than this; weights are not worth following.
MAX_KNOWN_ELEMENTS = 64


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """`None` always stands for "not known".

    `known` holds a small value. For integers and booleans it is an array of objects, each a
    number, a `Symbol` or `None`. `container` is the full type of a sequence, optional or map;
    `dtype` is then that of its elements.
    """

    dtype: DType | None = None
    shape: Shape | None = None
    known: Array | None = None
    container: onnx.TypeProto | None = None

    @cached_property
    def constant(self) -> Array | None:
        """The value, if every element of it is known."""
        if self.known is None or self.known.dtype != object:
            return self.known
        if any(item is None or isinstance(item, Symbol) for item in self.known.flat):
            return None
        return self.known.astype(self.dtype)

    def type_proto(self, names: dict[Symbol, str] | None = None) -> onnx.TypeProto:
        """The ONNX type. `names` collects a unique name for each symbol; without it, labels."""
        if self.container is not None:
            return self.container
        if self.dtype is None:
            return onnx.TypeProto()

        def spell(dim: int | Symbol) -> int | str | None:
            if isinstance(dim, int):
                return dim
            return dim.label if names is None else names.setdefault(dim, f"s{dim.serial}")

        shape = None if self.shape is None else [spell(dim) for dim in self.shape]
        return onnx.helper.make_tensor_type_proto(element_type(self.dtype), shape)


def element_type(dtype: Any) -> int:
    """ONNX's number for a NumPy type, as Cast's `to` wants it."""
    return int(ir.DataType.from_numpy(np.dtype(dtype)))


@cache
def is_float(dtype: DType | None) -> bool:
    return dtype is not None and ir.DataType.from_numpy(dtype).is_floating_point()


def facts_of_data(data: ir.TensorProtocol) -> TensorInfo:
    dtype, shape = data.dtype.numpy(), tuple(data.shape.numpy())
    if data.size > MAX_KNOWN_ELEMENTS or dtype.kind not in "fiub":
        return TensorInfo(dtype, shape)
    value = np.asarray(data.numpy())
    return TensorInfo(dtype, shape, value if dtype.kind == "f" else value.astype(object))


def facts_of_type(proto: onnx.TypeProto, symbols: dict[str, Symbol] | None = None) -> TensorInfo:
    """Read an ONNX type. An axis whose name is not in `symbols` gets a symbol of its own."""
    kind = proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return TensorInfo(facts_of_type(getattr(proto, kind).elem_type).dtype, container=proto)
    if kind != "tensor_type":
        return TensorInfo(container=proto if kind else None)
    tensor = proto.tensor_type
    dtype = ir.DataType(tensor.elem_type).numpy() if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return TensorInfo(dtype)

    def read(dim: onnx.TensorShapeProto.Dimension) -> int | Symbol:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        if symbols is not None:
            return symbols.get(dim.dim_param) or Symbol()
        # Exporters write "?" on unrelated axes, and onnxruntime would take them to be equal.
        return Symbol(dim.dim_param if dim.dim_param not in ("", "?") else None)

    return TensorInfo(dtype, tuple(read(dim) for dim in tensor.shape.dim))
