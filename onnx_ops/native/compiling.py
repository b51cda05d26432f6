"""Compile the native kernels. Installing runs this, so it needs only the standard library."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onnx_ops.errors import OnnxOpsError
from onnx_ops.native.location import ANY_LIBRARY, PACKAGE, SOURCES, library_name

FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden"]
# A product may be fused with a sum, but nothing is reordered, and NaN and infinity stay themselves.
# Sums of integer tensors wrap around, as in NumPy.
FLAGS += ["-ffp-contract=fast", "-fno-math-errno", "-fwrapv"]
# Fusing nothing there gives every CPU, and the plain graph, the same weights to the last bit.
# Otherwise the copies of a model on several machines would drift apart.
FILE_FLAGS = {"adam.cpp": ["-ffp-contract=off"]}
# Each set's copy of a standard template has the same name, and the linker keeps the first. So the
# sets must stay in this order, in which a CPU that has one has all before it.
X86_SETS = {
    "portable": [],
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f", "-mavx512dq", "-mfma"],
}


def find_compiler() -> list[str] | None:
    """The command in `CXX`, or else the first usual one that exists. It must be GCC or Clang."""
    given = shlex.split(os.environ.get("CXX", ""))
    commands = [given] if given else [["c++"], ["g++"], ["clang++"]]
    return next((command for command in commands if shutil.which(command[0])), None)


def compile_library(folder: Path = PACKAGE, flags: Sequence[str] = ()) -> Path:
    """Build the library in `folder`, in place of any older one. `flags` are added to ours."""
    if (compiler := find_compiler()) is None:
        raise OnnxOpsError("there is no C++ compiler", remedy="Install g++ or clang++, or set CXX")
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / library_name()
    with tempfile.TemporaryDirectory(prefix=".build-", dir=folder) as scratch:
        units = _units()
        objects = [str(Path(scratch, f"{index}.o")) for index in range(len(units))]
        commands = [
            [*compiler, *FLAGS, *flags, *unit, "-o", target]
            for unit, target in zip(units, objects, strict=True)
        ]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_run, commands))
        linked = Path(scratch, library.name)
        _run([*compiler, *flags, "-shared", *objects, "-o", str(linked)])
        linked.replace(library)
    for older in set(folder.glob(ANY_LIBRARY)) - {library}:
        older.unlink(missing_ok=True)
    return library


def _units() -> list[list[str]]:
    """The arguments that differ between the object files."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    shared = ["-DONNX_OPS_X86"] if is_x86 else []
    units = [[*shared, "-c", str(path)] for path in sorted(SOURCES.glob("*.cpp"))]
    for name, switches in (X86_SETS if is_x86 else {"portable": []}).items():
        for path in sorted(SOURCES.glob("kernels/*.cpp")):
            own = FILE_FLAGS.get(path.name, [])
            units.append([f"-DINSTRUCTIONS={name}", *switches, *own, "-c", str(path)])
    return units


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise OnnxOpsError(f"`{shlex.join(command)}` failed:\n{done.stderr}")
