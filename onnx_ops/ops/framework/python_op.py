"""The graph's side of a Python op: pack the inputs, call NumPy, and unpack the results.

Every operator goes through one onnxruntime-extensions op, which takes and returns flat float64 and
int64 buffers. That op is registered once, so an operator may be defined at any time, and it
sidesteps the extensions' lack of optional inputs, list attributes, exact floats and float16.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_ops.graph.builder import op, vector
from onnx_ops.graph.helpers import assume_shape, guarded
from onnx_ops.graph.nodes import Node, Tensor, attach, constant
from onnx_ops.graph.shapes.symbols import unknown
from onnx_ops.graph.shapes.tensor_info import TensorInfo

# The extensions keep one table for each domain, and a table that grows breaks the sessions that use
# it. With a domain of its own, this op and other people's cannot break each other.
PYTHON_DOMAIN = "ai.onnx.contrib.onnx_ops"
PYTHON_OP = "CallNumPy"
BUFFER_TYPES = (np.dtype(np.float64), np.dtype(np.int64), np.dtype(np.int64))
# The third buffer is an index. For the inputs it has each one's rank and sizes. For the results it
# has a failure flag, then an entry for each one, then their sizes.
ENTRY = ("first element", "end of elements", "first size", "end of sizes")


def buffer_facts() -> list[TensorInfo]:
    return [TensorInfo(dtype, unknown(1)) for dtype in BUFFER_TYPES]


def call_numpy(
    name: str, inputs: Mapping[str, Tensor], attrs: Mapping[str, Any], outputs: Sequence[TensorInfo]
) -> list[Tensor]:
    """The results of the NumPy reference of the operator `name`."""
    # Each buffer starts with a filler, so that none is empty.
    floats, integers, index = ([constant([0], dtype)] for dtype in BUFFER_TYPES)
    for x in inputs.values():
        buffer = floats if x.is_float else integers
        buffer.append(x.reshape(op.Size(x)).astype(buffer[0].dtype))
        index.append(vector(op.Size(op.Shape(x)), op.Shape(x)))
    types = {key: x.dtype.name for key, x in inputs.items()}
    call = json.dumps({"operator": name, "inputs": types, "attrs": dict(attrs)})
    packed: list[Tensor | None] = [op.Concat(*parts, axis=0) for parts in (floats, integers, index)]
    node = Node(PYTHON_OP, packed, {"call": call}, PYTHON_DOMAIN, opset=1, name=name)
    *buffers, table = attach(node, buffer_facts())
    table = guarded(table, table[0] > 0, f"{name}: its Python function raised an exception")
    results = []
    for number, facts in enumerate(outputs):
        assert facts.dtype is not None
        start, stop, first, last = (table[1 + number * len(ENTRY) + i] for i in range(len(ENTRY)))
        rank = None if facts.shape is None else len(facts.shape)
        shape = table[first:last] if rank is None else table[first + np.arange(rank)]
        flat = buffers[facts.dtype.kind != "f"][start:stop].astype(facts.dtype)
        results.append(assume_shape(op.Reshape(flat, shape, allowzero=1), facts.shape))
    return results
