"""The Trainer's weights, optimiser slots and gradient sums, which change in place on the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort

from onnx_ops.graph.builder import input
from onnx_ops.graph.control import cond
from onnx_ops.graph.shapes.tensor_info import DType
from onnx_ops.graph.writing.serialize import build_ir
from onnx_ops.training.loop.device import Device, Values
from onnx_ops.training.optim.update import UpdateConfig, named, update
from onnx_ops.training.training_graph import TrainingGraph

# On a CPU, large weights are updated in slices, so that the optimiser's dozen passes over one
# slice stay in the cache. The limit on their number keeps the graph small for huge models.
_SLICE_ELEMENTS = 2**20
_MOST_SLICES = 256


@dataclass(frozen=True)
class _Slice:
    """A run of elements of the value `key`, as an input or output of the update."""

    key: str
    start: int
    count: int
    dtype: DType

    @property
    def name(self) -> str:
        return f"{self.key}@{self.start}"

    def located(self, values: Values) -> tuple[str, int, type, list[int], int]:
        value = values[self.key]
        address = value.data_ptr() + self.start * self.dtype.itemsize
        return value.device_name().lower(), 0, self.dtype.type, [self.count], address


class State:
    """`values` has the keys of `update`'s state."""

    def __init__(self, problem: TrainingGraph, recipe: UpdateConfig, device: Device) -> None:
        self.values = {"step": device.copy_of(np.array(0, np.int64))}
        for name, data in problem.initial.items():
            self.values[f"weight/{name}"] = device.copy_of(data.numpy())
        for name in named("gradient", problem.measured):
            data = problem.initial[name]
            for slot in recipe.optimizer.slots:
                zeros = np.zeros(data.shape.numpy(), data.dtype.numpy())
                self.values[f"{slot}/{name}"] = device.copy_of(zeros)

        total = sum(data.size for data in problem.initial.values())
        length = max(_SLICE_ELEMENTS, total // _MOST_SLICES) if device.name == "cpu" else total

        def slices(keys: list[str]) -> Iterator[_Slice]:
            for key in keys:
                data = problem.initial[key.partition("/")[2]]
                for start in range(0, data.size, length):
                    yield _Slice(key, start, min(length, data.size - start), data.dtype.numpy())

        self._measured = list(slices(list(problem.measured)))
        stored = list(slices([key for key in self.values if key != "step"]))
        state = {"step": input("state/step", np.int64, [])}
        state |= {s.name: input(f"state/{s.name}", s.dtype, [s.count]) for s in stored}
        measured = {s.name: input(s.name, s.dtype, [s.count]) for s in self._measured}
        momenta = {
            s.name.removeprefix("statistic/"): problem.momenta[s.key.removeprefix("statistic/")]
            for s in self._measured
            if s.key.startswith("statistic/")
        }
        rate, scale = input("learning_rate", np.float32, []), input("scale", np.float32, [])
        outputs = update(recipe, state, measured, momenta, rate, scale)
        inputs = [*state.values(), *measured.values(), rate, scale]
        self._session = device.session(build_ir(inputs, outputs))

        self._binding = binding = self._session.io_binding()
        self._norm, self._skipped = np.zeros((), np.float32), np.zeros((), np.bool_)
        for name, report in [("gradient_norm", self._norm), ("skipped", self._skipped)]:
            binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(report))
        binding.bind_ortvalue_output("next/step", self.values["step"])
        self._stored = {part.name: part.located(self.values) for part in stored}
        for name, place in self._stored.items():
            binding.bind_output(f"next/{name}", *place)

    def update(self, measured: Values, lr: float, scale: float) -> tuple[float, bool]:
        """Take one step. Returns the gradient's norm, and whether the step was skipped."""
        scalars = {"learning_rate": np.array(lr, np.float32), "scale": np.array(scale, np.float32)}
        for name, value in scalars.items():
            self._binding.bind_cpu_input(name, value)
        # Bound anew each time: binding takes a copy of a value that is read on another device.
        self._binding.bind_ortvalue_input("state/step", self.values["step"])
        for name, place in self._stored.items():
            self._binding.bind_input(f"state/{name}", *place)
        for part in self._measured:
            self._binding.bind_input(part.name, *part.located(measured))
        self._session.run_with_iobinding(self._binding)
        return float(self._norm), bool(self._skipped)


class Sums:
    """What several batches measured, added up."""

    def __init__(self, problem: TrainingGraph, device: Device) -> None:
        self.values: Values = {}
        totals, terms = {}, {}
        for key in problem.measured:
            data = problem.initial[key.partition("/")[2]]
            shape, dtype = data.shape.numpy(), data.dtype.numpy()
            self.values[key] = device.empty(shape, dtype)
            totals[key], terms[key] = input(f"sum/{key}", dtype, shape), input(key, dtype, shape)
        restart = input("restart", np.bool_, [])
        sums = cond(
            restart, lambda: list(terms.values()), lambda: [totals[k] + terms[k] for k in terms]
        )
        outputs = {f"next/{key}": total for key, total in zip(terms, sums, strict=True)}
        inputs = [restart, *totals.values(), *terms.values()]
        self._session = device.session(build_ir(inputs, outputs))

    def add(self, measured: Values, restart: bool) -> None:
        binding, flag = self._session.io_binding(), np.array(restart)
        binding.bind_cpu_input("restart", flag)
        for key, total in self.values.items():
            binding.bind_ortvalue_input(key, measured[key])
            binding.bind_ortvalue_input(f"sum/{key}", total)
            binding.bind_ortvalue_output(f"next/{key}", total)
        self._session.run_with_iobinding(binding)
