"""Our operators and users' own, by their NumPy references."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir


def operator_reference(node: ir.Node, attrs: Mapping[str, Any]) -> Callable[..., Any] | None:
    return None
