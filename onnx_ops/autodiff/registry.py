"""Which operators have a gradient, and where it comes from.

The first of these that a node has is used:

1. the user's rule, or else the user's lowering;
2. the node's custom VJP, which a rewrite gave it;
3. our rule;
4. our lowering, or the restatement of a fused operator;
5. the body of its local function, or else that in its schema.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from onnx_ops.graph.nodes import Node, Tensor
from onnx_ops.graph.overrides import FOREIGN_OUTPUTS, OVERRIDDEN, Key
from onnx_ops.graph.replay import rank_only
from onnx_ops.graph.shapes.tensor_info import TensorInfo

Gradients = Tensor | Sequence[Tensor | None] | None
Cotangents = Sequence[Tensor | None]
Lowering = Callable[[Node], Tensor | Sequence[Tensor]]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[[Node, Any], Gradients]
    broadcasts: bool
    all_outputs: bool


RULES: dict[Key, Rule] = {}
LOWERINGS: dict[Key, Lowering] = {}
USER_RULES: dict[Key, Rule] = {}
USER_LOWERINGS: dict[Key, Lowering] = {}

# In place of an operator's name: every operator of that domain.
ANY_OPERATOR = "*"


def find_rule(node: Node) -> Rule | None:
    """The rule for `node`'s operator, unless there is none or the user gave it a lowering."""
    key = node.domain, node.op_type
    if key in OVERRIDDEN:
        return USER_RULES.get(key)
    return RULES.get(key) or RULES.get((node.domain, ANY_OPERATOR))


def find_lowering(node: Node) -> Lowering | None:
    key = node.domain, node.op_type
    return USER_LOWERINGS.get(key) or LOWERINGS.get(key)


def _is_ours(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "__module__", "")).startswith("onnx_ops.")


def vjp(
    *op_types: str,
    domain: str = "",
    broadcasts: bool = False,
    all_outputs: bool = False,
    like_input: int | None = None,
) -> Callable[[F], F]:
    """Register `rule(node, g)`, which returns one gradient for each input, in order.

    It is for the operators `op_types` of `domain`, and comes before any rule of ours.
    `None` is a gradient of zero. A wanted input that the result leaves out is refused by name.
    With `broadcasts`, a gradient may have the output's shape, and is summed to the input's.
    With `all_outputs`, `g` is a list with a cotangent or `None` for each output.
    `like_input` says that a foreign node's outputs have the type and shape of that input.
    """

    def register(function: F) -> F:
        for op_type in op_types:
            table = RULES if _is_ours(function) else USER_RULES
            table[domain, op_type] = Rule(function, broadcasts, all_outputs)
            if table is USER_RULES:
                OVERRIDDEN.add((domain, op_type))
            if domain:
                FOREIGN_OUTPUTS[domain, op_type] = outputs
        return function

    def outputs(node: Node, declared: Sequence[TensorInfo]) -> list[TensorInfo]:
        if like_input is not None:
            return [replace(node.operands[like_input].facts, known=None)] * len(declared)
        dtype = next((x.dtype for x in node.operands if x.is_float), None)
        return [
            TensorInfo(dtype) if facts.dtype is None else rank_only(facts) for facts in declared
        ]

    return register


def lowering(*op_types: str, domain: str = "") -> Callable[[F], F]:
    """Register `lower(node)`, which computes the node's outputs from simpler operators.

    The forward pass keeps the node itself; the gradient is that of the simpler operators.
    """

    def register(function: F) -> F:
        for op_type in op_types:
            table = LOWERINGS if _is_ours(function) else USER_LOWERINGS
            table[domain, op_type] = function
            if table is USER_LOWERINGS:
                OVERRIDDEN.add((domain, op_type))
        return function

    return register


def custom_vjp(
    output: Tensor, inputs: list[Tensor], rule: Callable[[Cotangents], Gradients]
) -> None:
    """Give the new node that makes `output` its own rule, which leads straight back to `inputs`.

    The nodes in between are skipped. Where `rule` returns `None`, the usual rules apply.
    """
    assert output.node is not None
    output.node.custom_vjp = (inputs, rule)
