"""The Trainer's second half of a step: a few small graphs, each run on one block after another."""

import math
from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnx_ops.graph.builder import input, op
from onnx_ops.graph.nodes import Tensor
from onnx_ops.graph.shapes.tensor_info import DType
from onnx_ops.graph.writing.serialize import build_ir
from onnx_ops.training.loop.blocks import Block, Mover, is_in_place
from onnx_ops.training.loop.device import Device, Session, Values, bind_arrays
from onnx_ops.training.loop.state import BlockValues, State
from onnx_ops.training.optim.optimizers import UpdateRule
from onnx_ops.training.optim.update import NORM_EPSILON, UpdateConfig, running_mean

# On a CPU, a large block is updated in slices, so that the optimiser's dozen passes over one slice
# stay in the cache.
_SLICE_ELEMENTS = 2**20

# The shape that a graph is built for. `None` stands for a slice of any length.
Extent = tuple[int, ...] | None


class Updater:
    """Does on `state` what `optim.update` does in a step file."""

    def __init__(self, state: State, config: UpdateConfig, device: Device) -> None:
        self._state, self._config, self._device = state, config, device
        self._session = cache(lambda build, *arguments: Session(device, partial(build, *arguments)))
        for block in state.blocks:  # so that a fault in a user's transform shows at once
            self._move_session(block)

    def accumulate(self, measured: BlockValues) -> None:
        """Add a batch's gradients and statistics to the state's sums."""
        for block, term in measured.items():
            if (total := self._state.sums.setdefault(block, term)) is not term:
                session = self._session(_sum_model, block.dtype, self._extent(block)).started()
                for binding in self._bindings(session, block, {"total": total, "term": term}):
                    session.run_with_iobinding(binding)

    def apply(self, lr: float, scale: float) -> float:
        """Take a step with `scale` times the sums, if their norm is finite. Returns that norm."""
        state, limit = self._state, self._config.clip_norm
        gradients = {b: x for b, x in state.sums.items() if isinstance(b.mover, UpdateRule)}
        norm = scale * math.sqrt(sum(map(self._squares, gradients, gradients.values())))
        if math.isfinite(norm):
            clip = 1.0 if limit is None else min(limit / (norm + NORM_EPSILON), 1.0)
            state.steps += 1
            for block in state.sums:
                self._move(block, lr, scale * clip if block in gradients else scale)
        state.sums.clear()
        return norm

    def _squares(self, block: Block, gradient: ort.OrtValue) -> float:
        session, total = (
            self._session(_squares_model, block.dtype, self._extent(block)).started(),
            0.0,
        )
        for binding in self._bindings(session, block, {"gradient": gradient}):
            binding.bind_output("squares", "cpu")
            session.run_with_iobinding(binding)
            total += float(binding.get_outputs()[0].numpy())
        return total

    def _move(self, block: Block, lr: float, factor: float) -> None:
        session, values = self._move_session(block), self._state.values[block]
        scalars = {
            "scalar/factor": np.array(factor, block.dtype),
            "scalar/step": np.array(self._state.steps, np.float64),
            "scalar/rate": np.array(lr, np.float32),
        }
        for binding in self._bindings(
            session, block, values | {"gradient": self._state.sums[block]}
        ):
            bind_arrays(binding, scalars)
            new = values
            if not is_in_place(block.mover):
                new = {kind: self._device.empty(block.shape, block.dtype) for kind in values}
                for kind, value in new.items():
                    binding.bind_ortvalue_output(f"next/{kind}", value)
            session.run_with_iobinding(binding)
            self._state.values[block] = new  # only now, or a failed run would lose the weight

    def _move_session(self, block: Block) -> ort.InferenceSession:
        arguments = (block.dtype, self._extent(block), block.mover, self._config)
        return self._session(_move_model, *arguments).started()

    def _extent(self, block: Block) -> Extent:
        return None if is_in_place(block.mover) else block.shape

    def _bindings(
        self, session: ort.InferenceSession, block: Block, buffers: Values
    ) -> Iterator[ort.IOBinding]:
        """One for each slice of `buffers`. An output `next/<name>` goes over the input `<name>`."""
        outputs, size = {output.name for output in session.get_outputs()}, math.prod(block.shape)
        length = (
            _SLICE_ELEMENTS if self._device.name == "cpu" and is_in_place(block.mover) else size
        )
        for start in range(0, size, max(length, 1)):
            binding, shape = session.io_binding(), self._extent(block)
            shape = (min(length, size - start),) if shape is None else shape
            for name, buffer in buffers.items():
                address = buffer.data_ptr() + start * block.dtype.itemsize
                place = (self._device.name, 0, block.dtype.type, list(shape), address)
                binding.bind_input(name, *place)
                if f"next/{name}" in outputs:
                    binding.bind_output(f"next/{name}", *place)
            yield binding


def _inputs(dtype: DType, extent: Extent, *names: str) -> dict[str, Tensor]:
    first = input(names[0], dtype, ["elements"] if extent is None else extent)
    return {name: Tensor(first.facts, name=name) for name in names}


def _sum_model(dtype: DType, extent: Extent) -> ir.Model:
    total, term = _inputs(dtype, extent, "total", "term").values()
    return build_ir([total, term], {"next/total": total + term})


def _squares_model(dtype: DType, extent: Extent) -> ir.Model:
    (gradient,) = _inputs(dtype, extent, "gradient").values()
    return build_ir([gradient], {"squares": op.ReduceSumSquare(gradient, keepdims=0)})


def _move_model(dtype: DType, extent: Extent, mover: Mover, config: UpdateConfig) -> ir.Model:
    slot_names = mover.slots if isinstance(mover, UpdateRule) else ()
    buffers = _inputs(dtype, extent, "weight", "gradient", *slot_names)
    factor, step = input("scalar/factor", dtype, []), input("scalar/step", np.float64, [])
    rate, slots = input("scalar/rate", np.float32, []), {name: buffers[name] for name in slot_names}
    weight, measured = buffers["weight"], buffers["gradient"] * factor
    if isinstance(mover, UpdateRule):
        weight = mover.at(config.rate(rate, step), step)(weight, measured, slots)
    else:
        weight = running_mean(weight, measured, mover)
    outputs = {f"next/{kind}": value for kind, value in {"weight": weight, **slots}.items()}
    return build_ir([*buffers.values(), factor, step, rate], outputs)
