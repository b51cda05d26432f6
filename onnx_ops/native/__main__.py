"""`python -m onnx_ops.native [FLAG...]` builds the native kernels, and prints their path.

The flags go to the compiler. Without any, a library that is up to date stays.
"""

import sys

from onnx_ops.errors import OnnxOpsError
from onnx_ops.native.compiling import compile_library
from onnx_ops.native.location import library_folder, library_name

library, flags = library_folder() / library_name(), sys.argv[1:]
try:
    if flags or not library.exists():
        print("Compiling the native kernels", file=sys.stderr)
        compile_library(library.parent, flags)
except (OnnxOpsError, OSError) as error:
    sys.exit(f"The native kernels were not built: {error}")
print(library)
