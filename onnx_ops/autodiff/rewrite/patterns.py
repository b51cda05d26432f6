"""Recognise the groups of nodes that exporters write for one layer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx_ops.graph import Node, Tensor
from onnx_ops.graph.activity import active_tensors
from onnx_ops.graph.schemas import FUSED_DOMAIN

# A pattern is a name that binds any tensor, a number, or (operator, *patterns of its inputs).
Pattern = str | float | tuple[Any, ...]


@dataclass
class Match:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)


class Matcher:
    """Matches only groups whose inner values nothing else reads, and whose numbers are fixed."""

    def __init__(
        self, nodes: Sequence[Node], outputs: Iterable[Tensor], wrt: Sequence[Tensor]
    ) -> None:
        self.visible = {*outputs, *wrt}
        self.varying = active_tensors(nodes, wrt)
        self.readers: dict[Tensor, set[Node]] = defaultdict(set)
        for node in nodes:
            self.note(node)

    def replace_reader(self, node: Node, copy: Node) -> None:
        """Let `copy` stand for `node`, as a reader and as the maker of its outputs."""
        for source in copy.sources:
            self.readers[source].discard(node)
        self.note(copy)
        for old, new in zip(node.outputs, copy.outputs, strict=False):
            self.carry_over(old, new)

    def carry_over(self, old: Tensor, new: Tensor) -> None:
        """Let `new` stand for `old`, whose readers are still to be copied."""
        self.readers[new] |= self.readers[old]
        for tensors in (self.visible, self.varying):
            if old in tensors:
                tensors.add(new)

    def note(self, node: Node) -> None:
        for source in node.sources:
            self.readers[source].add(node)

    def forget(self, node: Node) -> None:
        for source in node.sources:
            self.readers[source].discard(node)

    def number(self, tensor: Tensor) -> float | None:
        value = tensor.constant
        fixed = value is not None and value.size == 1 and tensor not in self.varying
        return float(value.item()) if fixed and value is not None else None

    def match(self, pattern: Pattern, tensor: Tensor) -> Match | None:
        for found in self._matches(pattern, tensor, Match()):
            inner = [x for node in found.nodes[1:] for x in node.outputs]
            private = all(self.readers[x] <= {*found.nodes} for x in inner)
            if private and self.visible.isdisjoint(inner):
                return found
        return None

    def has_form(self, pattern: Pattern, tensor: Tensor) -> bool:
        """Whether it matches, whatever else reads the inner values."""
        return any(self._matches(pattern, tensor, Match()))

    def _matches(self, pattern: Pattern, tensor: Tensor, found: Match) -> Iterable[Match]:
        node = tensor.node
        if isinstance(pattern, str):
            if found.tensors.get(pattern, tensor) is tensor:
                yield Match(found.tensors | {pattern: tensor}, found.nodes)
        elif not isinstance(pattern, tuple):
            if (value := self.number(tensor)) is not None and math.isclose(
                value, pattern, rel_tol=1e-6
            ):
                yield found
        elif node is not None and node.op_type == pattern[0] and node.domain in ("", FUSED_DOMAIN):
            operands, entered = node.operands, Match(found.tensors, [*found.nodes, node])
            if pattern[-1] is Ellipsis:
                pattern, operands = pattern[:-1], operands[: len(pattern) - 2]
            if len(operands) == len(pattern) - 1:
                orders = (
                    [operands, operands[::-1]] if node.op_type in ("Add", "Mul") else [operands]
                )
                for order in orders:
                    yield from self._all(pattern[1:], order, entered)

    def _all(
        self, patterns: Sequence[Pattern], tensors: Sequence[Tensor], found: Match
    ) -> Iterable[Match]:
        if not patterns:
            yield found
            return
        for first in self._matches(patterns[0], tensors[0], found):
            yield from self._all(patterns[1:], tensors[1:], first)
