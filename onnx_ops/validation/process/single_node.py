"""Run one node on onnxruntime, for want of a NumPy reference."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_ops.graph.schemas import IR_VERSION
from onnx_ops.validation.process.sandbox import Crash, RunError, Sandbox
from onnx_ops.validation.process.worker import Target
from onnx_ops.validation.reference.kernels import is_wide
from onnx_ops.validation.reference.steps import Step


class SingleNode:
    """`step` as a function of arrays. They come in float64, whatever its kernel takes."""

    def __init__(self, box: Sandbox, step: Step) -> None:
        self._box, self._step = box, step
        self._paths: dict[type, str] = {}
        self._types: list[type] = [np.float32, np.float64, np.float16]

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        errors = []
        for dtype in self._types:
            given = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
            feeds = {name: x.astype(dtype) if is_wide(x) else x for name, x in given.items()}
            if dtype not in self._paths:
                self._paths[dtype] = self._box.write(self._model(feeds))
            try:
                outputs = self._box.run(Target(self._paths[dtype]), feeds)
            except Crash:
                raise
            except RunError as error:
                errors.append(error)
                continue
            self._types = [dtype]
            return tuple(outputs.get(f"y{i}") for i in range(len(self._step.outputs)))
        raise errors[0]

    def _model(self, feeds: dict[str, Any]) -> ir.Model:
        step = self._step
        values = {
            name: ir.Value(name=name, type=ir.TensorType(ir.DataType.from_numpy(x.dtype)))
            for name, x in feeds.items()
        }
        inputs = [values.get(f"x{i}") for i in range(len(step.inputs))]
        outputs = [ir.Value(name=f"y{i}" if y.name else "") for i, y in enumerate(step.outputs)]
        node = ir.Node(step.node.domain, step.node.op_type, inputs, step.attrs, outputs=outputs)
        graph = ir.Graph(
            list(values.values()),
            [y for y in outputs if y.name],
            nodes=[node],
            opset_imports=dict(step.frame.opsets),
            name="node",
        )
        return ir.Model(graph, ir_version=IR_VERSION)
