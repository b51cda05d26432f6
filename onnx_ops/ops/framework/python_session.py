"""The run-time side of Python ops: onnxruntime-extensions calls NumPy, and no exception escapes."""

import json
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnxruntime as ort

from onnx_ops.errors import OnnxOpsError
from onnx_ops.graph.shapes.tensor_info import Array
from onnx_ops.ops.framework.definition import find_operator
from onnx_ops.ops.framework.python_op import BUFFER_TYPES, ENTRY, PYTHON_DOMAIN, PYTHON_OP

_registering = threading.Lock()
_library: list[str] = []
# An op runs on the thread that called `run`, which finds the op's exception here.
_failure = threading.local()


class PythonOpSession(ort.InferenceSession):  # type: ignore[misc]
    """A session that can run Python ops, and whose runs raise what their functions raise."""

    def __init__(self, model: Any, sess_options: Any = None, *args: Any, **kwargs: Any) -> None:
        options = sess_options or ort.SessionOptions()
        options.register_custom_ops_library(_library_path())
        with _original_exception():  # onnxruntime runs nodes with constant inputs as it loads
            super().__init__(model, options, *args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with _original_exception():
            return super().run(*args, **kwargs)

    def run_with_ort_values(self, *args: Any, **kwargs: Any) -> Any:
        with _original_exception():
            return super().run_with_ort_values(*args, **kwargs)

    def run_with_iobinding(self, *args: Any, **kwargs: Any) -> Any:
        with _original_exception():
            return super().run_with_iobinding(*args, **kwargs)


@contextmanager
def _original_exception() -> Iterator[None]:
    _failure.error = None
    try:
        yield
    except Exception:
        error, _failure.error = _failure.error, None
        if error is None:
            raise
        raise error from error.__cause__


def _library_path() -> str:
    """Import the extensions, which is slow, and register our one op, both only once."""
    with _registering:
        if not _library:
            try:
                import onnxruntime_extensions as extensions
            except ImportError as error:
                raise OnnxOpsError(
                    "this model has Python ops, which need the package onnxruntime-extensions",
                    remedy="Install it, or export the operators with impl 'graph'",
                ) from error
            kinds = extensions.PyCustomOpDef
            types = [kinds.dt_double if t.kind == "f" else kinds.dt_int64 for t in BUFFER_TYPES]
            extensions.onnx_op(
                op_type=f"{PYTHON_DOMAIN}::{PYTHON_OP}", inputs=types, outputs=types, attrs=["call"]
            )(_invoke)
            _library.append(extensions.get_library_path())
    return _library[0]


def _invoke(floats: Array, integers: Array, index: Array, call: str) -> tuple[Array, ...]:
    try:
        request = json.loads(call)
        arrays = dict(_unpack(request["inputs"], floats, integers, index))
        results = find_operator(request["operator"]).reference(arrays, **request["attrs"])
        return _pack(list(results.values()))
    except BaseException as error:  # even Ctrl-C would abort the process if it got out
        _failure.error = error
        return tuple(np.ones(1, dtype) for dtype in BUFFER_TYPES)


def _unpack(
    types: dict[str, str], floats: Array, integers: Array, index: Array
) -> Iterator[tuple[str, Array]]:
    buffers, index = [floats[1:], integers[1:]], index[1:]
    for name, dtype in types.items():
        shape, index = index[1 : 1 + index[0]], index[1 + index[0] :]
        which = int(np.dtype(dtype).kind != "f")
        flat, buffers[which] = np.split(buffers[which], [math.prod(shape)])
        yield name, flat.reshape(shape).astype(dtype)


def _pack(results: Sequence[Array]) -> tuple[Array, ...]:
    buffers: list[list[Array]] = [[np.zeros(1, dtype)] for dtype in BUFFER_TYPES[:2]]
    entries, sizes = [0], list[int]()
    for result in results:
        buffer = buffers[result.dtype.kind != "f"]
        start, first = sum(map(len, buffer)), 1 + len(ENTRY) * len(results) + len(sizes)
        entries += [start, start + result.size, first, first + result.ndim]
        sizes += result.shape
        buffer.append(result.ravel().astype(buffer[0].dtype))
    return *map(np.concatenate, buffers), np.array(entries + sizes, np.int64)
