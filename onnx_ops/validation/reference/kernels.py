"""The table of NumPy kernels that take the place of onnx.reference's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_ops.validation.reference.rounding import Rounding


@dataclass
class Quantisers:
    """How a model's quantisers round in this pass, and the type of each that has run so far."""

    rounding: Rounding = field(default_factory=Rounding)
    types: dict["Call", Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Call:
    """What a kernel knows of its node. `attrs` includes the schema's defaults."""

    op_type: str
    attrs: dict[str, Any]
    opset: int
    outputs: int
    quantisers: Quantisers = field(default_factory=Quantisers)

    def constant(self, value: Any) -> Any:
        return self.quantisers.rounding.constant(self, value)

    def levels(self, steps: Any, zero: Any, dtype: Any, clips: bool = True) -> Any:
        """As `Rounding.levels`. Where levels have become floats, an exact pass knew the type."""
        types = self.quantisers.types
        if dtype != np.float64:
            types[self] = dtype
        return self.quantisers.rounding.levels(self, steps, zero, types[self], clips)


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


def filled(inputs: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    """`inputs`, with `None` for the optional ones that are left out at the end."""
    return (*inputs, *[None] * (count - len(inputs)))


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
