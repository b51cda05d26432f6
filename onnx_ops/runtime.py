"""onnxruntime sessions, on the provider that was asked for."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from onnx_ops.errors import GraphError, InputError, OnnxOpsError, ProviderError, suggest
from onnx_ops.graph.files.checks import every_node
from onnx_ops.graph.files.models import (
    FilePath,
    ModelLike,
    describe,
    load,
    save,
    to_proto,
    weight_bytes,
)
from onnx_ops.graph.files.stored_data import spelt_location, stored_tensors
from onnx_ops.native.loader import register_kernels
from onnx_ops.ops.framework.python_session import PythonOpSession

# Each key is also the provider's device name, as `OrtValue` and `IOBinding` take it.
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}

# Larger models reach onnxruntime through a file: bytes would be held several times over.
_MAX_BYTES_IN_MEMORY = 2**24
_FATAL_ONLY = 4
# That of onnxruntime-extensions. The domain of our own Python op starts with it too.
_EXTENSIONS_DOMAIN = "ai.onnx.contrib"


def session(
    model: ModelLike,
    provider: str = "cpu",
    threads: int | None = None,
    *,
    options: ort.SessionOptions | None = None,
    native: bool = True,
) -> ort.InferenceSession:
    """A session on `provider`, "cpu" or "cuda". It never falls back to another one in silence.

    `threads` is the number for one operator. `options` are used in place of ours, and gain
    `threads` and the native kernels. With `native=False`, or off the CPU, plain graphs run.
    """
    ours = session_options(threads)
    if options is None:
        options = ours
    elif not isinstance(options, ort.SessionOptions):
        raise InputError(f"`options` must be an onnxruntime.SessionOptions, not {options!r}")
    elif threads is not None:
        options.intra_op_num_threads = threads
    return open_session(model, provider, options, native=native)


def session_options(threads: int | None = None) -> ort.SessionOptions:
    """Options under which a gradient graph frees its activations early."""
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InputError(f"`threads` must be a positive integer, not {threads!r}")
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.log_severity_level = _FATAL_ONLY  # errors arrive as exceptions
    return options


def provider_name(provider: str) -> str:
    """A key of `PROVIDERS`, from that or from onnxruntime's own name, in any letter case."""
    name = str(provider).lower()
    name = next((key for key, full in PROVIDERS.items() if full.lower() == name), name)
    if name not in PROVIDERS:
        remedy = suggest(name, PROVIDERS) or 'Use "cpu" or "cuda"'
        raise InputError(f"there is no provider {provider!r}", remedy=remedy)
    return name


def device(provider: str) -> str:
    """The device name of a provider that this onnxruntime has."""
    if PROVIDERS[name := provider_name(provider)] not in ort.get_available_providers():
        raise ProviderError(
            f"CUDA is not available: this onnxruntime {ort.__version__} was built without it",
            remedy="Uninstall onnxruntime, then install onnxruntime-gpu",
        )
    return name


def open_session(
    model: ModelLike,
    provider: str,
    options: ort.SessionOptions,
    *,
    checked: bool = False,
    native: bool = True,
) -> ort.InferenceSession:
    """As `session`, with the caller's options. A model that we built is `checked` already."""
    on_cpu = device(provider) == "cpu"
    loaded, scratch = model if checked and isinstance(model, ir.Model) else load(model), None
    replaced = register_kernels(loaded, options, native and on_cpu)
    source: str | bytes
    if isinstance(model, str | os.PathLike):
        source = _path_beside_data(model, loaded)
    elif weight_bytes(loaded) <= _MAX_BYTES_IN_MEMORY:
        source = to_proto(loaded).SerializeToString()
    else:
        scratch = tempfile.TemporaryDirectory(prefix="onnx_ops-", ignore_cleanup_errors=True)
        source = str(Path(scratch.name, "model.onnx"))
        save(loaded, source, external_data=True)
    kind = PythonOpSession if has_python_ops(loaded, replaced) else ort.InferenceSession
    del loaded, replaced
    try:
        return _start(kind, source, provider, options)
    except GraphError as error:
        raise GraphError(error.cause, node=describe(model)) from None
    finally:
        if scratch is not None:
            scratch.cleanup()


def _path_beside_data(path: FilePath, model: ir.Model) -> str:
    """The path for onnxruntime, which looks for external data only beside the one that it gets."""
    tensors = (x for x in stored_tensors(model) if isinstance(x, ir.ExternalTensor))
    is_beside = all(Path(path).parent.joinpath(spelt_location(x)).exists() for x in tensors)
    return os.fspath(path) if is_beside else os.path.realpath(path)


def has_python_ops(model: ir.Model, replaced: Sequence[ir.Function] = ()) -> bool:
    """Whether it has any outside the functions that native kernels have `replaced`."""
    idle = {node for function in replaced for node in function.all_nodes()}
    running = (node for node in every_node(model) if node not in idle)
    return any(node.domain.startswith(_EXTENSIONS_DOMAIN) for node in running)


def _start(
    kind: type[ort.InferenceSession],
    source: str | bytes,
    provider: str,
    options: ort.SessionOptions,
) -> ort.InferenceSession:
    wanted = PROVIDERS[device(provider)]
    providers = list(dict.fromkeys([wanted, PROVIDERS["cpu"]]))
    try:
        started = kind(source, options, providers=providers, enable_fallback=0)
    except Exception as error:  # onnxruntime's exceptions have no narrower base class
        if isinstance(error, OnnxOpsError):
            raise
        if wanted != PROVIDERS["cpu"] and re.search("CUDA|CUDNN|CUBLAS", str(error)):
            raise ProviderError(f"CUDA did not start: {explain(error)}") from None
        raise GraphError(f"onnxruntime cannot load it: {explain(error)}") from None
    started.disable_fallback()
    if wanted not in started.get_providers():
        raise ProviderError(
            "CUDA is not active: onnxruntime has the provider, but could not load it",
            remedy="Check that `nvidia-smi` lists a GPU, and that the CUDA and cuDNN libraries "
            f"for onnxruntime-gpu {ort.__version__} are on the library path",
        )
    return started


def is_onnxruntime_error(error: Exception) -> bool:
    """Its exceptions have no common base class."""
    return isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime.")


def explain(error: Exception) -> str:
    """onnxruntime's message, without its status code and its C++ source positions."""
    text = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error)
    )
    text = re.sub(r"\S+\.(cc|h|cpp):\d+ (.*?\)( const)?( \[with .*?\])? )?", "", text)
    return " ".join(text.split()).rstrip(".")
