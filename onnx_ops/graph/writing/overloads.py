"""Functions that share a name, which older runtimes mix up in silence: all calls go to one."""

import onnx_ir as ir
import onnxruntime as ort
from packaging.version import Version

from onnx_ops.graph.files.checks import every_node
from onnx_ops.graph.schemas import FUSED_DOMAIN

_FIRST_RUNTIME = "1.27"


def rename_if_mixed_up(model: ir.Model) -> bool:
    """Give overloads names of their own, such as `Name__2`. Says whether there were any to rename.

    Nearly every gradient file has several forms of a fused function, so those are always renamed.
    Operators are found by their names, which they keep unless this onnxruntime is too old.
    """
    is_old = Version(ort.__version__) < Version(_FIRST_RUNTIME)
    keys = {
        key
        for key, function in model.functions.items()
        if function.overload and (is_old or function.domain == FUSED_DOMAIN)
    }
    for node in every_node(model) if keys else ():
        if node.op_identifier() in keys:
            node.op_type, node.overload = f"{node.op_type}__{node.overload}", ""
    for key in list(model.functions) if keys else ():
        function = model.functions.pop(key)
        if key in keys:
            function.name, function.overload = f"{function.name}__{function.overload}", ""
        model.functions[function.identifier()] = function
    return bool(keys)
