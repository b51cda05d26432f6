"""The graph under construction: tensors, the nodes that make them, and the order of those.

Each node has a serial number above those of the nodes that it reads, so sorting by it always gives
an order that can run. `attach` establishes that, and `ancestors` checks it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike
from onnx.defs import OpSchema

from onnx_ops.errors import GraphError
from onnx_ops.graph.numpy_syntax import Numbers, NumpySyntax
from onnx_ops.graph.schemas import (
    BASE_OPSET,
    RANDOM_OPS,
    attribute_defaults,
    find_schema,
    first_opset,
    input_type_names,
)
from onnx_ops.graph.scopes import MAIN, Scope, current_scope, name_prefix
from onnx_ops.graph.shapes.inference import infer
from onnx_ops.graph.shapes.tensor_info import Array, TensorInfo, facts_of_data
from onnx_ops.graph.weights.origin import Origin

next_serial = itertools.count().__next__
_WITH_BODIES = frozenset(["If", "Loop", "Scan"])


class Tensor(NumpySyntax):
    """A value in a graph: an input, a weight, a literal or a node's output.

    `facts` is what is known before the graph runs. A stored tensor has `data`, and one that was
    read from a file also has an `origin`. `==` compares identity; `op.Equal` compares elements.
    """

    def __init__(
        self,
        facts: TensorInfo,
        *,
        node: Node | None = None,
        name: str | None = None,
        data: ir.TensorProtocol | None = None,
        scope: Scope = MAIN,
        origin: Origin | None = None,
    ) -> None:
        self.facts, self.node, self.name, self.data, self.origin = facts, node, name, data, origin
        self.scope = scope if node is None else node.scope

    @classmethod
    def _literal(cls, value: Any, dtype: DTypeLike | None = None) -> Self:
        return cast(Self, as_tensor(value, dtype))

    @classmethod
    def _op(cls, op_type: str, *operands: Self | Numbers, **attrs: Any) -> Self:
        return cast(Self, standard_outputs(op_type, operands, attrs)[0])

    @property
    def constant(self) -> Array | None:
        """The value, if it is small and the same in every run."""
        return self.facts.constant

    def named(self, name: str) -> Tensor:
        """The same value under a name, by which `wrt` and `of` can find it."""
        result = self._op("Identity", self)
        result.name = name
        return result

    def __repr__(self) -> str:
        shape = "" if self.facts.shape is None else list(self.facts.shape)
        name = f" {self.name!r}" if self.name else ""
        return f"tensor{name} {'' if self.facts.dtype is None else self.dtype}{shape}".rstrip()


Size = int | Tensor
Operand = Tensor | Numbers


@dataclass(frozen=True, eq=False)
class IncludedModel:
    """What a model that is included in a graph hands on to the files that are built from it."""

    prefix: str
    metadata: Mapping[str, str]


@dataclass(eq=False)
class Node:
    """One operator call. Absent optional inputs are `None`.

    `attach` gives it its outputs and its `serial`. From then on it computes the same thing for
    good: a pass that wants another graph makes other nodes.
    """

    op_type: str
    inputs: list[Tensor | None]
    attrs: dict[str, Any]
    domain: str = ""
    opset: int = BASE_OPSET
    name: str | None = None
    function: Body | None = None
    outputs: list[Tensor] = field(default_factory=list)
    scope: Scope = field(default_factory=current_scope.get)
    prefix: str = field(default_factory=name_prefix.get)
    serial: int = -1
    custom_vjp: tuple[list[Tensor], Callable[..., Any]] | None = None  # see autodiff.registry
    extends: Node | None = None  # see `extend`
    included_from: IncludedModel | None = None

    @property
    def label(self) -> str:
        """What the names of nodes that derive from this one start with."""
        return self.name or self.output.name or self.prefix + self.op_type

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def input(self) -> Tensor:
        return self.operands[0]

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are present."""
        return [tensor for tensor in self.inputs if tensor is not None]

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def schema(self) -> OpSchema | None:
        return find_schema(self.op_type, self.opset, self.domain)

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute's value: the node's own, else the schema's default, else `default`."""
        if name in self.attrs or self.schema is None:
            return self.attrs.get(name, default)
        return attribute_defaults(self.schema).get(name, default)

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attrs.values() if isinstance(value, Body)]

    @property
    def captures(self) -> list[Tensor]:
        """The outer tensors that this node's branches or loop body read."""
        return list(dict.fromkeys(tensor for body in self.bodies for tensor in body.captures))

    @property
    def sources(self) -> list[Tensor]:
        has_bodies = self.op_type in _WITH_BODIES
        return self.operands + self.captures if has_bodies else self.operands

    @property
    def is_random(self) -> bool:
        """Whether two runs on the same inputs can differ."""
        if self.op_type == "Dropout":
            training = self.optional(2)
            return training is not None and (training.constant is None or bool(training.constant))
        bodies = [*self.bodies, *filter(None, [self.function])]
        return self.op_type in RANDOM_OPS or any(n.is_random for b in bodies for n in b.nodes)

    def __str__(self) -> str:
        operator = f"{self.domain}.{self.op_type}" if self.domain else self.op_type
        if self.name:
            return f"{operator} {self.name!r}"
        named = next((tensor.name for tensor in self.outputs if tensor.name), None)
        return f"{operator} (output {named!r})" if named else operator


class Body:
    """A branch, loop body or function body, with the outer tensors that it reads."""

    def __init__(self, scope: Scope, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.scope, self.inputs, self.outputs = scope, inputs, outputs
        self.nodes = ancestors(outputs, lambda node: node.scope is scope)
        read = [*(tensor for node in self.nodes for tensor in node.sources), *outputs]
        self.captures = [tensor for tensor in dict.fromkeys(read) if tensor.scope is not scope]


def ancestors(
    tensors: Iterable[Tensor], within: Callable[[Node], bool] = lambda _: True
) -> list[Node]:
    """The nodes that `tensors` depend on, in the order of their making."""
    found = {x.node for x in tensors if x.node is not None and within(x.node)}
    pending = list(found)
    while pending:
        reader = pending.pop()
        for source in reader.sources:
            if (node := source.node) is None:
                continue
            if node.serial >= reader.serial:
                raise GraphError(f"it reads {source}, which was made after it", node=str(reader))
            if node not in found and within(node):
                found.add(node)
                pending.append(node)
    return sorted(found, key=lambda node: node.serial)


def made_since(tensors: Iterable[Tensor], serial: int) -> list[Node]:
    """The ancestors of `tensors` that are newer than `serial`."""
    return ancestors(tensors, lambda node: node.serial > serial)


def leaves(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The inputs, weights and literals that `tensors` depend on."""
    read = [*(x for node in ancestors(tensors) for x in node.sources), *tensors]
    return [x for x in dict.fromkeys(read) if x.node is None]


def stored_shape(tensor: Tensor) -> tuple[int, ...]:
    """The shape of a stored tensor's data. An input's default has one, whatever it declares."""
    assert tensor.data is not None
    return tuple(tensor.data.shape.numpy())


def with_nested(nodes: Iterable[Node]) -> Iterator[Node]:
    """`nodes`, each after those of its branches or loop body."""
    for node in nodes:
        for body in node.bodies:
            yield from with_nested(body.nodes)
        yield node


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """A literal. Python floats become float32 and integers int64, unless `dtype` is given."""
    array = np.asarray(value)
    if array.dtype.kind not in "fiubV":
        raise GraphError(f"{value!r} is neither a tensor nor numbers")
    if dtype is None and array.dtype.kind == "f" and not isinstance(value, np.ndarray | np.generic):
        dtype = np.float32 if array.size else np.int64
    if dtype is not None:
        if np.dtype(dtype).kind in "iub" and array.dtype.kind == "f" and np.any(array % 1):
            raise GraphError(f"{value!r} does not fit {np.dtype(dtype)}", remedy="Use .astype()")
        array = array.astype(dtype)
    data = ir.Tensor(np.array(array, order="C"))
    return Tensor(facts_of_data(data), data=data)


def as_tensor(value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """`value` itself if it is a tensor, else a literal of type `dtype`."""
    return value if isinstance(value, Tensor) else constant(value, dtype)


def attach(node: Node, facts: Sequence[TensorInfo]) -> list[Tensor]:
    """Put `node` last in the order, and give it outputs with these facts, unchecked."""
    for source in node.sources:
        if source.data is None and not node.scope.sees(source.scope):
            raise GraphError(
                f"{source} belongs to another loop, branch or function",
                node=str(node),
                remedy="Pass it in as an argument, or return it from there",
            )
    node.serial = next_serial()
    node.outputs = [Tensor(item, node=node) for item in facts]
    if node.op_type == "Dropout" and not node.domain and len(facts) == 1:
        # No other node could compute the mask again, so it is there from the start.
        mask = TensorInfo(np.dtype(np.bool_), facts[0].shape)
        node.outputs.append(Tensor(mask, node=node, name=""))
    return node.outputs[: len(facts)]


def extend(node: Node, added: Sequence[TensorInfo], **changes: Any) -> list[Tensor]:
    """Further outputs of `node`'s computation, such as those that a backward pass needs.

    They belong to a second node with these `changes`, so `node` stays as it is. A file that needs
    both holds one node with all the outputs.
    """
    twin = replace(node, custom_vjp=None, extends=node.extends or node, **changes)
    outputs = attach(twin, [*(x.facts for x in node.outputs), *added])
    for output in outputs:
        output.name = None if twin.bodies else ""  # "" marks one that may be left out
    return outputs[len(node.outputs) :]


def all_outputs(node: Node, count: int) -> list[Tensor]:
    """The first `count` outputs of a standard node, with the optional ones that it lacks."""
    if len(node.outputs) >= count:
        return node.outputs[:count]
    return [*node.outputs, *extend(node, output_facts(node, count)[len(node.outputs) :])]


def output_facts(node: Node, count: int) -> list[TensorInfo]:
    """Check a standard node, and infer `count` outputs."""
    if (schema := node.schema) is None:
        first_opset(node.op_type)
        raise GraphError(f"opset {node.opset} does not have this operator", node=str(node))
    inputs = [None if tensor is None else tensor.facts for tensor in node.inputs]
    try:
        return infer(schema, node.opset, node.attrs, inputs, count)
    except GraphError as error:
        operands = ", ".join(map(repr, node.operands))
        raise GraphError(error.cause, node=f"{node} of {operands}", remedy=error.remedy) from None


def standard_outputs(
    op_type: str,
    operands: Sequence[Operand | None],
    attrs: Mapping[str, Any],
    count: int = 0,
    opset: int = 0,
) -> list[Tensor]:
    """Make and check a standard node, and return its required outputs, or `count` if that is more.

    Literals take the type of the tensors that they must match. `opset` defaults to the oldest.
    """
    given = {name: value for name, value in attrs.items() if value is not None}
    node = Node(op_type, [], given, opset=opset or first_opset(op_type))
    if (schema := node.schema) is None:
        raise GraphError(f"opset {node.opset} does not have this operator", node=str(node))
    names = input_type_names(schema)
    typed = [(x, names[min(i, len(names) - 1)] if names else "") for i, x in enumerate(operands)]
    bound = {name: x.facts.dtype for x, name in typed if isinstance(x, Tensor)}
    node.inputs = [None if x is None else as_tensor(x, bound.get(name)) for x, name in typed]
    while node.inputs and node.inputs[-1] is None:
        node.inputs.pop()
    if op_type == "Split" and not count:
        count = attrs.get("num_outputs") or cast(int, node.operands[-1].size(0))
    return attach(node, output_facts(node, max(count, schema.min_output, 1)))
