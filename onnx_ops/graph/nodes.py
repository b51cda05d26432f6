"""The nodes of a graph under construction, and the scopes that they live in."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from onnx.defs import OpSchema

from onnx_ops.graph.schemas import BASE_OPSET, RANDOM_OPS, attribute_defaults, find_schema

if TYPE_CHECKING:
    from onnx_ops.graph.builder import Tensor

next_serial = itertools.count().__next__


@dataclass(frozen=True, eq=False)
class Scope:
    """The main graph, or the body of a branch, loop or function. A function has no parent."""

    parent: Scope | None = None

    def sees(self, other: Scope) -> bool:
        return self is other or (self.parent is not None and self.parent.sees(other))


MAIN = Scope()
current_scope = ContextVar("scope", default=MAIN)
name_prefix = ContextVar("name_prefix", default="")


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@dataclass(eq=False)
class Node:
    """One operator call. Absent optional inputs are `None`."""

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
    serial: float = field(default_factory=next_serial)
    custom_vjp: tuple[list[Tensor], Callable[..., Any]] | None = None  # see autodiff.registry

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
        return self.operands + self.captures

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
    found: set[Node] = set()
    pending = list(tensors)
    while pending:
        node = pending.pop().node
        if node is not None and node not in found and within(node):
            found.add(node)
            pending.extend(node.sources)
    return sorted(found, key=lambda node: node.serial)
