"""Ordinary operators that run on quantised levels. Their gradient is that of the same on floats."""

import numpy as np

from onnx_ops.errors import GradientError
from onnx_ops.graph.activity import is_level
from onnx_ops.graph.nodes import Node, Tensor, standard_outputs
from onnx_ops.graph.schemas import input_type_names


def as_floats(node: Node, active: list[bool]) -> list[Tensor | None]:
    """The inputs of `node`, with its `active` levels and those of the same type cast to float32."""
    if node.schema is None or node.bodies or node.op_type.startswith("Bit"):
        raise GradientError("quantised values have no gradient through it")
    names, formals = input_type_names(node.schema), node.schema.inputs
    slots = [min(index, len(names) - 1) for index in range(len(node.inputs))]
    levels = {
        names[slot]
        for slot, x, is_active in zip(slots, node.inputs, active, strict=True)
        if x is not None and is_active and is_level(x)
    }
    for slot in slots:
        if names[slot] in levels and "tensor(float)" not in formals[slot].types:
            raise GradientError(
                f"its input {formals[slot].name!r} holds quantised values, and has no gradient"
            )
    return [
        x.astype(np.float32) if x is not None and names[slot] in levels else x
        for slot, x in zip(slots, node.inputs, strict=True)
    ]


def on_floats(node: Node, *inputs: Tensor | None) -> list[Tensor]:
    """The operator of `node` on `as_floats`."""
    return standard_outputs(node.op_type, inputs, node.attrs, len(node.outputs), node.opset)
