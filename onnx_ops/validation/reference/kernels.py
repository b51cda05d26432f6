"""The table of NumPy kernels that take the place of onnx.reference's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir


@dataclass(frozen=True)
class Call:
    """What a kernel knows of its node. `attrs` includes the schema's defaults."""

    op_type: str
    attrs: dict[str, Any]
    opset: int
    outputs: int


Kernel = Callable[..., Any]
KERNELS: dict[tuple[str, str], Kernel] = {}
NARROW_FLOATS = frozenset(
    kind.numpy() for kind in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
)


def kernel(*op_types: str, domain: str = "") -> Callable[[Kernel], Kernel]:
    """Register `function(call, *inputs)`, which returns an array or a tuple of them."""

    def register(function: Kernel) -> Kernel:
        KERNELS.update({(domain, op_type): function for op_type in op_types})
        return function

    return register


def widen(value: Any) -> Any:
    """A floating-point array, or a sequence of them, in float64. Anything else as it is."""
    if isinstance(value, list):
        return [widen(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype in NARROW_FLOATS:
        return value.astype(np.float64)
    return value


def is_wide(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(is_wide, value))
    return isinstance(value, np.ndarray) and value.dtype == np.float64
