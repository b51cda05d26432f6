"""Stand-ins for NVIDIA's libraries, on which onnxruntime-gpu's host code runs without a GPU.

    python build.py SITE LIB

SITE holds onnxruntime-gpu and CUDA's headers, and the libraries go to LIB. With them, the provider
places nodes, checks attributes and shapes, and copies tensors. Its kernels do nothing, so every
value that they should compute is wrong: this is never evidence of a result on a GPU.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
# Each library, the pattern of its functions in `nm`'s list, and a file that defines some of them.
LIBRARIES = [
    ("libcudart.so.13", r"(\w+)@libcudart", "runtime.c"),
    ("libcublas.so.13", r"(\w+)@libcublas\.", None),
    ("libcublasLt.so.13", r"(\w+)@libcublasLt", None),
    ("libcurand.so.10", r"\b(curand\w+)", None),
    ("libcuda.so.1", r"\b(cu[A-Z]\w+)", None),
    ("libcudnn.so.9", r"\b(cudnn[A-Z]\w+)", "cudnn.c"),
    # Asked for its kernels, onnxruntime starts TensorRT's provider too.
    ("libnvinfer.so.10", r"\b(createInfer\w+|getInferLib\w+|getPluginRegistry)", None),
    ("libnvonnxparser.so.10", r"\b(createNvOnnx\w+)", None),
]


def needed_names(site):
    folder = site / "onnxruntime/capi"
    cuda, tensorrt = (folder / f"libonnxruntime_providers_{x}.so" for x in ("cuda", "tensorrt"))
    linked = subprocess.check_output(["nm", "-D", "--undefined-only", cuda, tensorrt], text=True)
    # cuDNN is opened at run time, so its names are only strings in the provider.
    return linked + b"\n".join(re.findall(rb"cudnn[A-Z]\w+", cuda.read_bytes())).decode()


def compile_library(path, functions, sources, headers):
    with tempfile.TemporaryDirectory() as scratch:
        defaults, versions = Path(scratch, "defaults.c"), Path(scratch, "versions")
        weak = "__attribute__((weak)) long {}() {{ return 0; }}\n"
        defaults.write_text("".join(map(weak.format, sorted(functions))))
        versions.write_text(f"{path.name} {{ global: *; }};")
        linking = f"-Wl,-soname,{path.name},--version-script={versions}"
        flags = ["-w", "-shared", "-fPIC", f"-I{headers}", linking]
        subprocess.run(["gcc", *flags, *sources, defaults, "-o", path], check=True)


def main(site, lib):
    lib.mkdir(parents=True, exist_ok=True)
    names, headers = needed_names(site), site / "nvidia/cu13/include"
    for library, pattern, source in LIBRARIES:
        sources = [HERE / source] if source else []
        compile_library(lib / library, set(re.findall(pattern, names)), sources, headers)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
