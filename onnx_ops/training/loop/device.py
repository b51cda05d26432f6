"""Sessions and values that stay on the provider's device."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnx_ops import runtime
from onnx_ops.errors import InputError
from onnx_ops.graph.builder import Tensor
from onnx_ops.graph.shapes.tensor_info import Array, DType
from onnx_ops.graph.writing.serialize import build_ir
from onnx_ops.training.batches import Batch, conformed, declared
from onnx_ops.training.training_graph import TrainingGraph

Values = dict[str, ort.OrtValue]


@dataclass(frozen=True)
class Device:
    """`name` is "cpu" or "cuda"."""

    name: str
    threads: int | None

    def session(self, model: ir.Model) -> ort.InferenceSession:
        options = runtime.session_options(self.threads)
        # A pattern is kept for each shape of batch, so memory would grow with their number.
        options.enable_mem_pattern = False
        # Sessions take turns, and one's idle threads must not spin while another works.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return runtime.open_session(model, self.name, options)

    def empty(self, shape: Sequence[int], dtype: DType) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_shape_and_type(list(shape), dtype.type, self.name)

    def copy_of(self, array: Array) -> ort.OrtValue:
        value = self.empty(array.shape, array.dtype)
        value.update_inplace(np.asarray(array, order="C"))
        return value


class BatchRunner:
    """Computes `outputs` from a batch and the current weights."""

    def __init__(
        self, problem: TrainingGraph, outputs: Mapping[str, Tensor], device: Device
    ) -> None:
        inputs = [*problem.inputs, *problem.weights.values()]
        model = build_ir(inputs, outputs, opset=problem.model.opset)
        self._session, self._device = device.session(model), device
        self._weights = {name: str(x.name) for name, x in problem.weights.items()}
        self._outputs = list(outputs)
        self._inputs = [declared(x) for x in problem.inputs]

    def run(self, batch: Batch, state: Values, on_device: Collection[str] = ()) -> Values:
        """The outputs that are not `on_device` come to the host."""
        feeds = conformed(batch, self._inputs, "the batch")
        binding = self._session.io_binding()
        for name, input_name in self._weights.items():
            binding.bind_ortvalue_input(input_name, state[f"weight/{name}"])
        for name in self._outputs:
            binding.bind_output(name, self._device.name if name in on_device else "cpu")
        try:
            for name, array in feeds.items():
                # bind_cpu_input does not know the inputs that have a default.
                binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
            self._session.run_with_iobinding(binding)
        except RuntimeError as error:
            raise InputError(f"the model failed on the batch: {runtime.explain(error)}") from None
        return dict(zip(self._outputs, binding.get_outputs(), strict=True))
