"""Operators that a later opset spells differently, for a file in which newer nodes ask for it."""

import numpy as np
import onnx_ir as ir

# The opset in which each changed.
REDEFINED_IN = {"DFT": 20, "GridSample": 20}


def respell(node: ir.Node) -> None:
    """Turn a written node of the old form into the new one."""
    if node.op_type == "GridSample":
        mode = node.attributes.get_string("mode", "bilinear")
        node.attributes["mode"] = ir.AttrString("mode", mode.removeprefix("bi"))
        return
    axis = ir.tensor(np.array(node.attributes.get_int("axis", 1), np.int64))
    node.attributes.pop("axis", None)
    value = ir.Value(name=f"{node.outputs[0].name}/respelt_axis")
    node.prepend(ir.node("Constant", [], {"value": axis}, outputs=[value], name=value.name))
    node.resize_inputs(3)
    node.replace_input_with(2, value)
