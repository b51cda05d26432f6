"""Find the nodes, inputs and stored tensors on which no output depends."""

import onnx_ir as ir

from onnx_ops.graph.files.checks import label, subgraphs
from onnx_ops.validation.report import Check, listing


def check_unused(model: ir.Model) -> list[Check]:
    graph, read, dead = model.graph, set[ir.Value](), list[ir.Node]()
    _mark(graph, read, dead)
    # Exporters leave Constant nodes behind, which are stored tensors by another name.
    nodes = [label(node) for node in reversed(dead) if node.op_type != "Constant"]
    inputs = [str(x.name) for x in graph.inputs if x not in read and x.const_value is None]
    stored = [name for name, x in graph.initializers.items() if x not in read]
    stored += [str(node.outputs[0].name) for node in reversed(dead) if node.op_type == "Constant"]
    checks = []
    if nodes:
        message = f"no output depends on {listing(nodes, 3)}"
        checks.append(Check("unused", "warning", message, nodes[0]))
    for kind, names in (("input", inputs), ("stored tensor", stored)):
        if names:
            listed = f"{kind}{'s' * (len(names) > 1)} {listing(list(map(repr, names)), 3)}"
            message = f"no output depends on the {listed}"
            checks.append(Check("unused", "warning", message, tensor=names[0]))
    return checks or [Check("unused", "passed", "every node and input leads to an output")]


def _mark(graph: ir.Graph, read: set[ir.Value], dead: list[ir.Node]) -> None:
    """Add what the outputs need to `read`, and the other nodes to `dead`, last first."""
    read.update(graph.outputs)
    for node in reversed(graph):
        if read.isdisjoint(node.outputs):
            dead.append(node)
            continue
        read.update(filter(None, node.inputs))
        for body in subgraphs(node):
            _mark(body, read, dead)
