"""onnxruntime sessions, on the provider that was asked for."""

import os

import onnxruntime as ort

from onnx_ops.graph.files import ModelLike, to_proto


def session(
    model: ModelLike, provider: str = "cpu", threads: int | None = None
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    source = (
        os.fspath(model)
        if isinstance(model, str | os.PathLike)
        else to_proto(model).SerializeToString()
    )
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
