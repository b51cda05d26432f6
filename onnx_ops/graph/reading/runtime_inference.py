"""Ask onnxruntime for the types and ranks of a node that ONNX does not know, or does not accept."""

from functools import lru_cache

import onnx
import onnx_ir as ir
import onnxruntime as ort

from onnx_ops.errors import GraphError
from onnx_ops.graph.nodes import Node
from onnx_ops.graph.schemas import BASE_OPSET, IR_VERSION, onnx_attribute
from onnx_ops.graph.shapes.symbols import unknown
from onnx_ops.graph.shapes.tensor_info import DType, TensorInfo

_FATAL_ONLY = 4


def runtime_inference(node: Node, outputs: int) -> list[TensorInfo] | None:
    """`None` if onnxruntime does not load a model of just this node."""
    if node.bodies or any(x.facts.dtype is x.facts.container is None for x in node.operands):
        return None
    try:
        question = _model_of(node, outputs).SerializeToString()
    except (GraphError, TypeError, ValueError, ir.serde.SerdeError):  # a malformed attribute
        return None
    if (answer := _ask(question)) is None:
        return None
    # It reports a scalar and an unknown rank alike.
    return [TensorInfo(dtype, unknown(rank) if rank else None) for dtype, rank in answer]


def _model_of(node: Node, outputs: int) -> onnx.ModelProto:
    graph = onnx.GraphProto(name="probe")
    call = graph.node.add(op_type=node.op_type, domain=node.domain)
    for name, value in node.attrs.items():
        attr = onnx_attribute(name, value, node.schema)
        call.attribute.append(ir.serde.serialize_attribute(attr))
    for index, x in enumerate(node.inputs):
        call.input.append(name := "" if x is None else f"input_{index}")
        if x is not None and x.constant is not None and not x.is_float:
            graph.initializer.append(onnx.numpy_helper.from_array(x.constant, name))
        elif x is not None:
            graph.input.add(name=name).type.CopyFrom(x.facts.type_proto())
    for index in range(outputs):
        call.output.append(graph.output.add(name=f"output_{index}").name)
    opsets = {"": BASE_OPSET, node.domain: node.opset}
    imports = [onnx.helper.make_opsetid(*pair) for pair in opsets.items()]
    return onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=imports)


@lru_cache(maxsize=256)
def _ask(model: bytes) -> list[tuple[DType | None, int]] | None:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception:  # its exceptions have no narrower base class
        return None
    types = {f"tensor({kind.name.lower()})": kind.numpy() for kind in ir.DataType if kind}
    return [(types.get(output.type), len(output.shape)) for output in session.get_outputs()]
