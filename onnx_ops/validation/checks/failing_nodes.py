"""Find every node that fails by itself. onnxruntime stops at the first.

Each node runs alone, on what the nodes before it returned. Those behind a failure are left out.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_ops.graph.files.checks import label, reads
from onnx_ops.validation.model_under_test import Arrays, ModelUnderTest
from onnx_ops.validation.process.sandbox import RunError
from onnx_ops.validation.process.worker import Target
from onnx_ops.validation.report import Check

MAX_REPORTED = 8


def with_other_failures(
    first: Check, tested: ModelUnderTest, attempts: Iterable[Arrays]
) -> Iterator[Check]:
    """`first`, which is the model's own failure, and those that do not follow from it.

    Of several `attempts` at inputs, the one on which most nodes run counts.
    """
    deadline, most, failures = time.monotonic() + tested.box.seconds, -1, dict[ir.Node, str]()
    for feeds in attempts:
        count, found = _run_each(tested, feeds, deadline)
        if count > most:
            most, failures = count, found
    named = [node for node in failures if node.name and f"'{node.name}'" in _quoted(first.message)]
    own = next(iter(named or (failures if len(failures) == 1 else ())), None)
    yield first if own is None else replace(first, node=label(own))
    # If nothing runs, the fault is the file's, such as its opset.
    others = [node for node in failures if node is not own and (most or _differ(failures))]
    for node in others[:MAX_REPORTED]:
        message = f"{label(node)} fails by itself: {failures[node]}"
        yield replace(first, message=message, node=label(node))


def _quoted(message: str) -> str:
    """onnxruntime puts a node's name in quotes or in brackets."""
    return message.replace("(", "'").replace(")", "'")


def _differ(failures: dict[ir.Node, str]) -> bool:
    return len(set(failures.values())) > 1


def _run_each(
    tested: ModelUnderTest, feeds: Arrays, deadline: float
) -> tuple[int, dict[ir.Node, str]]:
    """How many nodes ran, and the error of each that failed."""
    graph, values, count, failures = tested.model.graph, dict(feeds), 0, {}
    last_reader = {x.name: node for node in graph for x in reads(node)}
    for node in graph:
        outer = [x for x in reads(node) if x.graph is graph]
        fed = [str(x.name) for x in outer if x.name in values or _stored(x) is None]
        if time.monotonic() > deadline:
            break
        if _stored(node.outputs[0]) is not None or not all(name in values for name in fed):
            continue
        given = {name: values[name] for name in fed}
        path = tested.box.write(_alone(tested.model, node, outer, given))
        try:
            values |= tested.box.run(Target(path, optimised=False), given)
            count += 1
        except RunError as error:
            failures[node] = str(error)
        tested.box.delete(path)
        for name in fed:
            if last_reader[name] is node:
                del values[name]
    return count, failures


def _stored(value: ir.Value) -> ir.TensorProtocol | None:
    node = value.producer()
    is_constant = node is not None and node.op_type == "Constant" and "value" in node.attributes
    return node.attributes["value"].value if node and is_constant else value.const_value


def _alone(model: ir.Model, node: ir.Node, outer: list[ir.Value], given: Arrays) -> ir.Model:
    graph = onnx.GraphProto(name="node", node=[ir.serde.serialize_node(node)])
    graph.input.extend(_declared(name, value) for name, value in given.items())
    stored = {x.name: _stored(x) for x in outer if x.name not in given}
    graph.input.extend(onnx.ValueInfoProto(name=name) for name in stored)
    graph.output.extend(onnx.ValueInfoProto(name=y.name) for y in node.outputs if y.name)
    alone = ir.serde.deserialize_graph(graph)
    for _ in stored:  # they were inputs only so that no weight had to be copied
        value = alone.inputs.pop()
        value.const_value = stored[value.name]
        alone.register_initializer(value)
    alone.opset_imports.update(model.opset_imports)
    version = max(model.ir_version, 4)  # before which an initializer had to be an input
    return ir.Model(alone, ir_version=version, functions=list(model.functions.values()))


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    is_sequence = isinstance(value, list)
    array = np.asarray(next(iter(value), np.float32(0)) if is_sequence else value)
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    if is_sequence:
        return onnx.helper.make_tensor_sequence_value_info(name, kind, None)
    return onnx.helper.make_tensor_value_info(name, kind, [None] * array.ndim)
