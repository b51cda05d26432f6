"""The model under test, and the variants of it that the checks run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import onnx_ir as ir

from onnx_ops.autodiff.manifest import METADATA_KEY, Manifest
from onnx_ops.errors import InputError
from onnx_ops.validation.process.sandbox import Sandbox
from onnx_ops.validation.process.single_node import SingleNode
from onnx_ops.validation.process.worker import Target
from onnx_ops.validation.reference import Evaluator

Arrays = dict[str, Any]


@dataclass
class Case:
    """One set of inputs. `outputs` are onnxruntime's, and `expected` came with the inputs."""

    label: str
    feeds: Arrays
    outputs: Arrays = field(default_factory=dict)
    expected: Arrays = field(default_factory=dict)


def _checked_manifest(model: ir.Model) -> Manifest | None:
    if (manifest := Manifest.read(model.metadata_props)) is None:
        return None
    graph = model.graph
    demands: list[tuple[Iterable[str], list[Any]]] = [
        ([*manifest.cotangents, *manifest.gradients.values()], [x.name for x in graph.outputs]),
        (filter(None, manifest.cotangents.values()), [x.name for x in graph.inputs]),
        (manifest.gradients, list(ir.convenience.create_value_mapping(graph))),
    ]
    for names, present in demands:
        if absent := set(map(str, names)).difference(present):
            raise InputError(
                f"its metadata entry {METADATA_KEY!r} names {min(absent)!r}, which it lacks",
                remedy="Export it again, or remove that entry",
            )
    return manifest if manifest.gradients else None


class ModelUnderTest:
    """`path` is the model's file, if it has one."""

    def __init__(self, model: ir.Model, path: str | None, box: Sandbox) -> None:
        self.model, self.box = model, box
        self.evaluator = Evaluator(model, time_limit=box.seconds)
        self.path = path or box.write(model)
        self.manifest = _checked_manifest(self.model)
        self._parts: dict[tuple[str, ...], tuple[str, list[str]]] = {}

    @cached_property
    def mixed_evaluator(self) -> Evaluator:
        """As `evaluator`, but onnxruntime runs the nodes that have no NumPy reference."""
        fallback = partial(SingleNode, self.box)
        return Evaluator(self.model, time_limit=self.box.seconds, fallback=fallback)

    def run(self, feeds: Mapping[str, Any], provider: str = "cpu") -> Arrays:
        return self.box.run(Target(self.path, provider), feeds)

    def trace(self, feeds: Mapping[str, Any], provider: str = "cpu") -> Arrays:
        """Every tensor of the main graph, from onnxruntime without its optimiser."""
        target = Target(self._exposed, provider, optimised=False)
        return {**feeds, **self.box.run(target, feeds)}

    def part(self, outputs: Sequence[str], feeds: Mapping[str, Any]) -> Arrays:
        """Some outputs, from only the nodes and the inputs that they need."""
        if (key := tuple(outputs)) not in self._parts:
            self._parts[key] = self._write_part(outputs)
        path, inputs = self._parts[key]
        return self.box.run(Target(path), {k: feeds[k] for k in inputs if k in feeds})

    def _write_part(self, outputs: Sequence[str]) -> tuple[str, list[str]]:
        steps = self.evaluator.needed(map(self.evaluator.value, outputs))
        nodes = {step.node for step in steps}
        read = {*outputs, *(value.name for step in steps for value in step.reads)}
        graph = (part := self.model.clone()).graph
        graph.outputs[:] = [value for value in graph.outputs if value.name in outputs]
        pairs = zip(self.model.graph, graph, strict=True)
        graph.remove([copy for node, copy in pairs if node not in nodes])
        graph.inputs[:] = [x for x in graph.inputs if x.name in read or x.const_value is not None]
        return self.box.write(part), [str(value.name) for value in graph.inputs]

    @cached_property
    def _exposed(self) -> str:
        graph = (exposed := self.model.clone()).graph
        present = set(graph.outputs)
        for node in graph:
            if node.op_type != "Constant":
                graph.outputs.extend(x for x in node.outputs if x.name and x not in present)
        return self.box.write(exposed)
