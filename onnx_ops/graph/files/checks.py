"""What every model is checked for as it is loaded, in time linear in its size."""

import graphlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnx_ops.errors import InputError, suggest
from onnx_ops.graph.schemas import attribute_types, find_schema

MAX_NESTING = 24
# Reading and differentiating a loop each go over its body several times, at every level.
MAX_LOOP_NESTING = 5
MAX_INLINED_NODES = 200_000
MAX_FAULTS = 10

# onnxruntime has these in the standard domain, also in opsets where ONNX does not.
_RUNTIME_ONLY = frozenset(
    (
        "Affine Crop DynamicSlice ImageScaler LayerNormalization MeanVarianceNormalization "
        "MemcpyFromHost MemcpyToHost ParametricSoftplus Scale ScaledTanh "
        "SimplifiedLayerNormalization ThresholdedRelu"
    ).split()
)
_GRAPH_KINDS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
_POSITIVE = frozenset(
    "blocksize dilations group hidden_size kernel_shape num_groups num_scan_inputs strides".split()
)


def label(node: ir.Node) -> str:
    """What a message calls the node."""
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    if node.name:
        return f"{operator} {node.name!r}"
    named = next((value.name for value in node.outputs if value.name), None)
    return f"{operator} (output {named!r})" if named else operator


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attr in node.attributes.data.values():
        if attr.type in _GRAPH_KINDS and attr.ref_attr_name is None:
            yield from [attr.value] if attr.type == ir.AttributeType.GRAPH else attr.value


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and every tensor that is read inside its subgraphs."""
    found = [value for value in node.inputs if value is not None and value.name]
    for graph in subgraphs(node):
        found += [*(value for inner in graph for value in reads(inner)), *graph.outputs]
    return list(dict.fromkeys(found))


def every_node(model: ir.Model) -> Iterator[ir.Node]:
    """Those of the main graph, of the functions, and of all their subgraphs."""
    pending: list[ir.Graph | ir.Function] = [*model.functions.values(), model.graph]
    while pending:
        for node in pending.pop():
            yield node
            pending.extend(subgraphs(node))


def opsets(model: ir.Model) -> dict[str, int]:
    """The version of each domain. A function's body is read at the model's opset."""
    owners = [*model.functions.values(), model]
    pairs = (pair for owner in owners for pair in owner.opset_imports.items())  # type: ignore[attr-defined]
    return {"" if domain == "ai.onnx" else domain: version for domain, version in pairs}


def check_and_sort(model: ir.Model) -> None:
    """Refuse a model that no command could use. Put its nodes in an order that can run."""
    _check_limits(model)
    versions = opsets(model)
    if not all(0 < version < 2**31 for version in versions.values()):
        raise InputError(f"its opset versions make no sense: {versions}")
    faults: list[InputError] = []
    for node in every_node(model):
        with _collecting(faults):
            for name, attr in node.attributes.items():
                if attr.ref_attr_name is None and attr.value is None:
                    raise InputError(f"the attribute {name!r} has no value", node=label(node))
            if not node.domain and node.op_identifier() not in model.functions:
                _check_standard_node(node, versions)
    graphs: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    for graph in graphs:
        with _collecting(faults):
            _check_graph(graph, set(), faults)
    for value in model.graph.inputs:
        if value.type is None or value.dtype == ir.DataType.UNDEFINED:
            faults.append(InputError(f"the input {value.name!r} has no type"))
    if faults:
        raise _together(faults)
    if not model.graph.outputs:
        raise InputError("its graph has no outputs")


@contextmanager
def _collecting(faults: list[InputError]) -> Iterator[None]:
    """Note a fault and go on, until there are too many to read."""
    if len(faults) > MAX_FAULTS:
        raise _together(faults)
    try:
        yield
    except InputError as error:
        if len(faults) > MAX_FAULTS:
            raise
        faults.append(error)


def _together(faults: list[InputError]) -> InputError:
    messages = list(dict.fromkeys(map(str, faults[:MAX_FAULTS])))
    if len(messages) == 1:
        return faults[0]
    count = f"{'over ' * (len(faults) > MAX_FAULTS)}{len(messages)}"
    return InputError("\n  ".join([f"it has {count} faults:", *messages]))


@dataclass(frozen=True)
class _Extent:
    """A graph's nodes once functions are inlined, its levels of nesting, and those of loops."""

    nodes: int = 0
    depth: int = 0
    loops: int = 0


def _check_limits(model: ir.Model) -> None:
    measured: dict[ir.Function | ir.Graph, _Extent] = {}

    def measure(graph: ir.Graph | ir.Function, path: list[ir.Graph | ir.Function]) -> _Extent:
        if graph in path:
            calls = [
                f.name for f in [*path[path.index(graph) :], graph] if isinstance(f, ir.Function)
            ]
            raise InputError(f"a function calls itself: {' -> '.join(calls)}")
        if graph not in measured and len(path) <= MAX_NESTING:
            nodes, depth, loops = len(graph), 0, 0
            for node in graph:
                called = model.functions.get(node.op_identifier())
                bodies: list[ir.Graph | ir.Function] = [] if called is None else [called]
                for body in bodies + list(subgraphs(node)):
                    inner = measure(body, [*path, graph])
                    nodes, depth = nodes + inner.nodes, max(depth, inner.depth + 1)
                    loops = max(loops, inner.loops + (node.op_type in ("Loop", "Scan")))
            measured[graph] = _Extent(nodes, depth, loops)
        if len(path) + measured.get(graph, _Extent()).depth > MAX_NESTING:
            raise InputError(f"its subgraphs and functions nest over {MAX_NESTING} levels deep")
        return measured[graph]

    for function in model.functions.values():
        measure(function, [])
    extent = measure(model.graph, [])
    if extent.loops > MAX_LOOP_NESTING:
        raise InputError(f"its loops nest over {MAX_LOOP_NESTING} levels deep")
    if extent.nodes - sum(map(len, measured)) > MAX_INLINED_NODES:
        raise InputError(f"its functions expand to over {MAX_INLINED_NODES:,} nodes")


@cache
def _required(schema: OpSchema) -> tuple[list[int], list[str]]:
    """The positions of the inputs, and the names of the attributes, that must be there."""
    single = OpSchema.FormalParameterOption.Single
    positions = [index for index, formal in enumerate(schema.inputs) if formal.option == single]
    return positions, [name for name, spec in schema.attributes.items() if spec.required]


def _check_standard_node(node: ir.Node, versions: Mapping[str, int]) -> None:
    def refusal(cause: str, remedy: str | None = None) -> InputError:
        return InputError(cause, node=label(node), remedy=remedy)

    if "" not in versions:
        raise InputError("it names no opset, so it may be cut off")
    if versions[""] > onnx.defs.onnx_opset_version():
        return  # onnxruntime may know this opset and run it. Reading it is refused.
    if (schema := find_schema(node.op_type, versions[""])) is None:
        if node.op_type in _RUNTIME_ONLY:
            return
        if onnx.defs.has(node.op_type):
            raise refusal(f"opset {versions['']} does not have this operator yet")
        names = (known.name for known in onnx.defs.get_all_schemas() if not known.domain)
        raise refusal(f"ONNX has no operator {node.op_type!r}", suggest(node.op_type, names))
    kinds, (positions, required) = attribute_types(schema), _required(schema)
    for name, attr in node.attributes.items():
        if name not in kinds and not name.startswith("__"):
            raise refusal(f"there is no attribute {name!r}", suggest(name, kinds))
        if attr.ref_attr_name is None and attr.type != kinds.get(name, attr.type):
            raise refusal(
                f"the attribute {name!r} must be {kinds[name].name}, not {attr.type.name}"
            )
    for name in _POSITIVE.intersection(node.attributes):
        value = node.attributes[name].value
        if value is not None and np.any(np.less(value, 1)):
            raise refusal(f"the attribute {name!r} must be positive, not {value}")
    if missing := [name for name in required if name not in node.attributes]:
        raise refusal(f"the attribute {missing[0]!r} is missing")
    inputs = node.inputs
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise refusal(f"it cannot take {len(inputs)} inputs")
    if absent := [index for index in positions if inputs[index] is None]:
        raise refusal(f"its input {schema.inputs[absent[0]].name!r} is missing")
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        raise refusal(f"it cannot have {len(node.outputs)} outputs")


def _check_graph(
    graph: ir.Graph | ir.Function, visible: set[ir.Value], faults: list[InputError]
) -> None:
    """`visible` holds the values of the enclosing graphs, and is left as it was."""
    stored = graph.initializers.values() if isinstance(graph, ir.Graph) else ()
    own = {*graph.inputs, *stored, *(value for node in graph for value in node.outputs)}
    if len({value.name for value in graph.inputs}) < len(graph.inputs):
        raise InputError("two inputs have the same name")
    visible |= own
    later, in_order = set(graph), True
    for node in graph:
        with _collecting(faults):
            _check_visible(node.inputs, visible, node)
        for body in subgraphs(node):
            _check_graph(body, visible, faults)
        in_order = in_order and later.isdisjoint(value.producer() for value in reads(node))
        later.remove(node)
    if not all(value.name for value in graph.outputs):
        raise InputError("an output has no name")
    with _collecting(faults):
        _check_visible(graph.outputs, visible, None)
    visible -= own
    if not in_order:
        _sort(graph)


def _check_visible(
    values: Iterable[ir.Value | None], visible: set[ir.Value], reader: ir.Node | None
) -> None:
    for value in values:
        if value is not None and value.name and value not in visible:
            raise InputError(
                f"nothing makes the {'tensor' if reader else 'output'} {value.name!r}",
                node=None if reader is None else label(reader),
                remedy=suggest(value.name, (known.name or "" for known in visible)),
            )


def _sort(graph: ir.Graph | ir.Function) -> None:
    nodes = set(graph)
    needs = {node: [p for x in reads(node) if (p := x.producer()) in nodes] for node in graph}
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        ring = [label(node) for node in error.args[1]]
        shown = ring if len(ring) <= 5 else [*ring[:3], "...", ring[-1]]
        raise InputError(f"its graph has a cycle: {' -> '.join(shown)}") from None
    graph.extend(node for node in order if node is not None)
