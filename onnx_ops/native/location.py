"""Where the library of native kernels lies. Its name holds a digest of the sources behind it."""

import hashlib
import os
import warnings
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parent
SOURCES = PACKAGE / "src"
ANY_LIBRARY = "libonnx_ops-*.so"


@cache
def library_name() -> str:
    digest = hashlib.sha256()
    for path in sorted([*SOURCES.rglob("*.cpp"), *SOURCES.rglob("*.h"), PACKAGE / "compiling.py"]):
        digest.update(path.read_bytes())
    return ANY_LIBRARY.replace("*", digest.hexdigest()[:12])


def library_folder() -> Path:
    return Path(os.environ.get("ONNX_OPS_NATIVE_FOLDER") or PACKAGE)


def native_library() -> str | None:
    """The path of the native kernels, for `register_custom_ops_library`. `None` if not built.

    A library that was built from other sources than the installed ones is passed over with a
    warning. The variable `ONNX_OPS_NATIVE_FOLDER` names another folder to look in.
    """
    folder = library_folder()
    if (path := folder / library_name()).exists():
        return str(path.absolute())
    if any(folder.glob(ANY_LIBRARY)):
        warnings.warn(
            "the native kernels are older than their sources, so plain graphs run instead. "
            "Build them again with `python -m onnx_ops.native`",
            stacklevel=1,
        )
    return None
