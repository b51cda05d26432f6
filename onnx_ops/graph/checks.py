"""What every model is checked for as it is loaded, in time linear in its size."""

from collections.abc import Iterator

import onnx_ir as ir


def label(node: ir.Node) -> str:
    """What a message calls the node."""
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    if node.name:
        return f"{operator} {node.name!r}"
    named = next((value.name for value in node.outputs if value.name), None)
    return f"{operator} (output {named!r})" if named else operator


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attr in node.attributes.values():
        if attr.ref_attr_name is None and attr.type == ir.AttributeType.GRAPH:
            yield attr.value
        elif attr.ref_attr_name is None and attr.type == ir.AttributeType.GRAPHS:
            yield from attr.value


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and every tensor that is read inside its subgraphs."""
    found = [value for value in node.inputs if value is not None and value.name]
    for graph in subgraphs(node):
        found += [*(value for inner in graph for value in reads(inner)), *graph.outputs]
    return list(dict.fromkeys(found))
