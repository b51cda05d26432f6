"""Patterns that load and run, but that onnxruntime is known to get wrong or to refuse."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnx_ops.graph.files.checks import every_node, label, opsets
from onnx_ops.graph.files.stored_data import stored_tensors
from onnx_ops.validation.process.sandbox import RunError, Sandbox
from onnx_ops.validation.process.worker import Target
from onnx_ops.validation.report import Check, listing


def check_hazards(model: ir.Model) -> list[Check]:
    found: dict[str, list[str]] = {}
    has_minus_infinity = any(
        tensor.size == 1 and tensor.dtype.is_floating_point() and tensor.numpy() == -np.inf
        for tensor in stored_tensors(model)
    )
    for node in every_node(model):
        if not node.domain and (hazard := _hazard(node, has_minus_infinity)):
            found.setdefault(hazard, []).append(label(node))
    checks = [
        Check("hazards", "warning", f"{listing(nodes, 3)}: {hazard}", nodes[0])
        for hazard, nodes in found.items()
    ]
    checks += [Check("hazards", "warning", message) for message in _declarations(model)]
    return checks or [Check("hazards", "passed", "none of the known ones")]


def _hazard(node: ir.Node, has_minus_infinity: bool) -> str | None:
    attrs = {name: attr.value for name, attr in node.attributes.items()}
    first = node.inputs[0] if node.inputs else None
    source = None if first is None else first.producer()
    match node.op_type:
        case "ScatterND" if attrs.get("reduction") not in (None, "none"):
            return (
                f"with reduction {attrs['reduction']!r}, onnxruntime loses updates to repeated "
                "indices when it runs on several threads. ScatterElements does not"
            )
        case "ScatterElements" if attrs.get("reduction") == "add":
            is_half = first is not None and first.dtype == ir.DataType.FLOAT16
            return "onnxruntime cannot add up float16 updates" if is_half else None
        case "ReduceLogSumExp" if has_minus_infinity:
            return "onnxruntime gives -inf for [-inf, -200]. Mask with a large finite number"
        case "RNN" | "GRU" | "LSTM" if attrs.get("layout"):
            return "onnxruntime refuses layout=1. Transpose to time-first instead"
        case "Log" if source is not None and source.op_type in ("Softmax", "Sigmoid"):
            return f"{source.op_type} rounds small values to 0, whose logarithm is -inf"
    return None


def _declarations(model: ir.Model) -> Iterator[str]:
    shapes = [value.shape for value in model.graph.inputs if value.shape is not None]
    if Counter(str(dim) for shape in shapes for dim in shape)["?"] > 1:
        yield "several input axes are named '?', and onnxruntime may take them to be equal"
    own = opsets(model).get("")
    for function in model.functions.values():
        if (version := function.opset_imports.get("", own)) != own:
            yield f"the function {function.name!r} is of opset {version}, but is read at {own}"


def check_versions(model: ir.Model, box: Sandbox) -> list[Check]:
    """Whether a model that does not load is too new: one Identity of its versions would tell."""
    opset = opsets(model).get("", 1)
    x = ir.Value(name="x", type=ir.TensorType(ir.DataType.FLOAT))
    node = ir.node("Identity", [x], outputs=[ir.Value(name="y")])
    graph = ir.Graph([x], node.outputs, nodes=[node], opset_imports={"": opset}, name="probe")
    try:
        box.open(Target(box.write(ir.Model(graph, ir_version=model.ir_version))))
    except RunError:
        message = (
            f"this onnxruntime cannot load opset {opset} with IR version {model.ir_version}. "
            "Export with older ones, such as opset 18 and IR version 10"
        )
        return [Check("hazards", "warning", message)]
    return []
