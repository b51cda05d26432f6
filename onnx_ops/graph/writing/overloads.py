"""Functions that share a name, which older runtimes mix up in silence: all calls go to one."""

import onnx_ir as ir
import onnxruntime as ort
from packaging.version import Version

from onnx_ops.graph.files.checks import every_node

_FIRST_RUNTIME = "1.27"


def rename_if_mixed_up(model: ir.Model) -> bool:
    """Give each overload a name of its own if this onnxruntime needs that. Says whether it did."""
    has_overloads = any(function.overload for function in model.functions.values())
    if not has_overloads or Version(ort.__version__) >= Version(_FIRST_RUNTIME):
        return False
    for node in every_node(model):
        if node.overload:
            node.op_type, node.overload = f"{node.op_type}__overload_{node.overload}", ""
    for key in [key for key, function in model.functions.items() if function.overload]:
        function = model.functions.pop(key)
        function.name, function.overload = f"{function.name}__overload_{function.overload}", ""
        model.functions[function.identifier()] = function
    return True
