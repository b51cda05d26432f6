"""Write every operator as test cases in ONNX's layout, for other runtimes to test against.

Each case is a folder with model.onnx and test_data_set_0/{input,output}_N.pb. The expected outputs
come from the NumPy references.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import onnx_ops
from export import folders
from onnx_ops import graph, ops

Arrays = dict[str, NDArray[Any]]


def write(folder: Path) -> Iterator[str]:
    for operator in ops.OPERATORS.values():
        if "graph" not in operator.impls:
            yield f"{operator.name}: left out, because it is only a Python op"
            continue
        for name, attrs in variants(operator):
            inputs = operator.sample(attrs=attrs)
            arrays = inputs | operator.reference(inputs, **attrs)
            write_case(folder / name, onnx_ops.export_op(operator.name, inputs, **attrs), arrays)
            yield name
            if operator.grad is not None:
                model = onnx_ops.export_op(operator.name, inputs, grad=True, **attrs)
                write_case(folder / f"{name}_with_grad", model, with_grad(operator, arrays, attrs))
                yield f"{name}_with_grad"


def variants(operator: ops.Operator[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Names and attributes: the defaults, and then each other choice of each option in turn."""
    yield operator.name, {}
    if operator.forward is not None:
        return  # the `_with_grad` cases cover a gradient operator's options
    for name, attribute in operator.attributes.items():
        for value in (False, True) if attribute.kind is bool else attribute.choices:
            if value != attribute.default:
                yield f"{operator.name}_{name}_{value}".lower(), {name: value}


def with_grad(operator: ops.Operator[Any], arrays: Arrays, attrs: Mapping[str, Any]) -> Arrays:
    """`arrays`, a random cotangent for the first output, and the gradients that it gives."""
    assert operator.grad is not None
    output = operator.outputs[0].name
    cotangent = np.random.default_rng(0).normal(size=arrays[output].shape)
    known = arrays | {f"{output}_grad": cotangent.astype(arrays[output].dtype)}
    needed = {slot.name: known.get(slot.name) for slot in operator.grad.inputs}
    return known | operator.grad.reference(needed, **attrs)


def write_case(folder: Path, model: onnx.ModelProto, arrays: Arrays) -> None:
    data_set = folder / "test_data_set_0"
    data_set.mkdir(parents=True, exist_ok=True)
    onnx_ops.save(model, folder / "model.onnx")
    for kind, values in (("input", model.graph.input), ("output", model.graph.output)):
        for index, value in enumerate(values):
            tensor = onnx.numpy_helper.from_array(arrays[value.name], value.name)
            with graph.atomic_write(data_set / f"{kind}_{index}.pb") as scratch:
                onnx.save_tensor(tensor, scratch)


if __name__ == "__main__":
    folders.run(write, __doc__)
