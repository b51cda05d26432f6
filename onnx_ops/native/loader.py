"""Register the native kernels with a session whose model has functions that they replace."""

import onnx_ir as ir
import onnxruntime as ort

from onnx_ops.errors import InputError
from onnx_ops.graph.reading.importer import OWN_DOMAIN
from onnx_ops.native.location import native_library
from onnx_ops.ops import OPERATORS
from onnx_ops.ops.framework.python_op import PYTHON_DOMAIN

# The library sets this entry of the options to the instruction set that it chose.
_REGISTERED = "onnx_ops.registered"


def register_kernels(
    model: ir.Model, options: ort.SessionOptions, wanted: bool
) -> list[ir.Function]:
    """Add the library to `options` if it is `wanted`, built, and of use to `model`.

    Returns the functions whose Python op will therefore never be called.
    """
    ours = [f for f in model.functions.values() if f.domain.split(".")[0] == OWN_DOMAIN]
    in_python = [f for f in ours if _is_built_in(f) and _calls_python(f)]
    # Whoever exported an operator with `impl="python"` wants NumPy to run.
    wanted = wanted and all(OPERATORS[f.name].body is None for f in in_python)
    if not wanted and ours and _is_registered(options):
        raise InputError(
            "this session is to run without native kernels, but its `options` already have them",
            remedy="Make new options",
        )
    if not wanted or not ours or (path := native_library()) is None:
        return []
    if not _is_registered(options):
        options.register_custom_ops_library(path)
    return in_python


def _is_built_in(function: ir.Function) -> bool:
    return function.name in OPERATORS and OPERATORS[function.name].is_built_in


def _calls_python(function: ir.Function) -> bool:
    return any(node.domain == PYTHON_DOMAIN for node in function.all_nodes())


def _is_registered(options: ort.SessionOptions) -> bool:
    try:
        return bool(options.get_session_config_entry(_REGISTERED))
    except RuntimeError:  # there is no other way to ask for an entry
        return False
