"""A row is a small model with inputs. Each `rows_*.py` file lists some as `ROWS`.

    row("Gather", values(3, 4), [0, 2], axis=1)             one node
    built("name", lambda a, b: a @ b, values(2, 3), ...)    builder code
    parsed("name", "<...> main (float[2] x) => ...", x=...) ONNX text

An array is a graph input, tried with static and with dynamic axes; `sized(array)` keeps its axes
static; `stored(array)` is a weight. Those that hold floats are differentiated. A list, a number
or `fixed(array)` is a constant.
"""

import importlib
import pkgutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_ops import graph


@dataclass(frozen=True)
class Operand:
    array: np.ndarray
    kind: str = "input"


def sized(array):
    return Operand(np.asarray(array), "sized")


def stored(array):
    return Operand(np.asarray(array), "stored")


def fixed(array):
    return Operand(np.asarray(array), "fixed")


def values(*shape, low=-2.0, high=2.0, seed=0):
    """Distinct, evenly spaced float32 values in a shuffled order, clear of round numbers."""
    count = int(np.prod(shape))
    rng = np.random.default_rng(zlib.crc32(repr((shape, low, high, seed)).encode()))
    spaced = (rng.permutation(count) + rng.uniform(0.3, 0.45)) / max(count, 1)
    return (low + (high - low) * spaced).reshape(shape).astype(np.float32)


def ints(*items):
    """A run-time vector of axes, pads or sizes, whose length is static."""
    return sized(np.array(items, np.int64))


@dataclass(frozen=True)
class Row:
    """`make` builds the model from an (element type, shape) pair for each operand."""

    name: str
    make: Callable[[dict], onnx.ModelProto]
    operands: dict[str, Operand]
    dynamic: bool = True
    twice: bool = True

    def but(self, **changes):
        """`dynamic=False` skips the check with dynamic axes; `twice=False`, second derivatives."""
        return replace(self, **changes)

    @property
    def wrt(self):
        return [
            n for n, x in self.operands.items() if x.kind != "fixed" and x.array.dtype.kind == "f"
        ]

    def feeds(self):
        return {n: x.array for n, x in self.operands.items() if x.kind in ("input", "sized")}

    def model(self, dynamic=False):
        def declared(name, operand):
            shape = list(operand.array.shape)
            if dynamic and operand.kind == "input":
                shape = [f"{name}_{axis}" for axis in range(len(shape))]
            return operand.array.dtype, shape

        model = self.make({name: declared(name, x) for name, x in self.operands.items()})
        for value in list(model.graph.input):
            if value.name not in self.feeds():
                model.graph.input.remove(value)
                array = self.operands[value.name].array
                model.graph.initializer.append(numpy_helper.from_array(array, value.name))
        return model

    def with_operands(self, change):
        return replace(self, operands={name: change(x) for name, x in self.operands.items()})


def _operand(value):
    if isinstance(value, Operand):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return Operand(np.asarray(value))
    array = np.asarray(value)
    if array.dtype.kind == "f":
        array = array.astype(np.float32 if array.size else np.int64)
    return fixed(array)


def _value_info(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def row(op_type, *inputs, outputs=1, opset=18, domain="", **attrs):
    """One node. `None` is an absent input."""
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    results = [f"y{index}" for index in range(outputs)]
    operands = {name: _operand(value) for name, value in zip(names, inputs, strict=True) if name}

    def make(types):
        body = helper.make_graph(
            [helper.make_node(op_type, names, results, domain=domain, **attrs)],
            "row",
            [_value_info(name, *declared) for name, declared in types.items()],
            [helper.make_empty_tensor_value_info(name) for name in results],
        )
        opsets = [helper.make_opsetid(*pair) for pair in {domain: 1, "": opset}.items()]
        return helper.make_model(body, ir_version=10, opset_imports=opsets)

    shapes = ("x".join(map(str, x.array.shape)) or "scalar" for x in operands.values())
    settings = (f"{key}={value}" for key, value in attrs.items())
    return Row("-".join([op_type, str(opset), *shapes, *settings]).replace(" ", ""), make, operands)


def built(name, function, *inputs, opset=18):
    """`function` takes one builder tensor for each input, and returns one tensor or several."""

    def make(types):
        tensors = [graph.input(key, *declared) for key, declared in types.items()]
        results = function(*tensors)
        listed = [results] if isinstance(results, graph.Tensor) else results
        return graph.build(tensors, {f"y{i}": y for i, y in enumerate(listed)}, opset=opset)

    return Row(name, make, {f"x{index}": _operand(value) for index, value in enumerate(inputs)})


def parsed(name, text, /, **inputs):
    """A model in ONNX's text form. Its inputs are declared again from the operands."""

    def make(types):
        model = onnx.parser.parse_model(text)
        for value in model.graph.input:
            value.CopyFrom(_value_info(value.name, *types[value.name]))
        return model

    return Row(name, make, {key: _operand(value) for key, value in inputs.items()})


def all_rows():
    modules = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    tables = (
        importlib.import_module(f"{__package__}.{m}") for m in modules if m.startswith("rows_")
    )
    return [entry for table in tables for entry in table.ROWS]
