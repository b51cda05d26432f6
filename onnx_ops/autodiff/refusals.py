"""One short report of all that blocks a gradient."""

import re
from collections.abc import Mapping, Sequence

from onnx_ops.errors import GradientError, OnnxOpsError
from onnx_ops.graph.nodes import Node

_UNKNOWN = re.compile(r"the (rank|type) of .* is not known")
_MOST_LINES = 19
_NAMED_IN_A_LINE = 3


def refusal(nodes: Sequence[Node], errors: Mapping[Node, OnnxOpsError]) -> GradientError:
    """The error for those of `nodes`, which are in order, whose rules raised `errors`."""
    blockers: dict[str, OnnxOpsError] = {}
    behind_blocker: set[Node | None] = set()
    for node in nodes:
        follows = any(source.node in behind_blocker for source in node.sources)
        found = _attributed(errors[node], node) if node in errors else []
        # A rank that is open only because an earlier blocker hides it is no cause of its own.
        found = [error for error in found if not (follows and _UNKNOWN.search(error.cause))]
        blockers |= {str(error): error for error in found}
        if found or follows:
            behind_blocker.add(node)
    count = "1 node blocks" if len(blockers) == 1 else f"{len(blockers)} nodes block"
    listed = list(blockers.values())
    return GradientError(f"{count} the gradient:", blockers=listed, lines=_grouped(listed))


def _attributed(error: OnnxOpsError, node: Node) -> list[OnnxOpsError]:
    """`error` as blockers that name `node`, and the node inside it where there is one."""
    inner = error.blockers if isinstance(error, GradientError) and error.blockers else [error]
    return [
        GradientError(e.cause, node=f"{e.node} in {node}" if e.node else str(node), remedy=e.remedy)
        for e in inner
    ]


def _grouped(blockers: Sequence[OnnxOpsError]) -> list[str]:
    """A line for each operator and cause, or where those are too many, for each cause."""
    by_cause: dict[str, dict[str, list[OnnxOpsError]]] = {}
    for blocker in blockers:
        cause = re.sub(r"tensor( '.*?')? \w*(\[.*?\])?", "a tensor", blocker.cause)
        operator = str(blocker.node).split()[0]
        by_cause.setdefault(cause, {}).setdefault(operator, []).append(blocker)
    groups = [group for operators in by_cause.values() for group in operators.values()]
    if len(groups) <= _MOST_LINES:
        return [_line(group, _some(group)) for group in groups]
    lines = [
        _line(next(iter(operators.values())), _counts(operators)) for operators in by_cause.values()
    ]
    if len(lines) > _MOST_LINES:
        rest = {name for operators in [*by_cause.values()][_MOST_LINES - 1 :] for name in operators}
        lines[_MOST_LINES - 1 :] = [f"and for other causes: {', '.join(sorted(rest))}"]
    return lines


def _line(group: Sequence[OnnxOpsError], nodes: str) -> str:
    return str(OnnxOpsError(" ".join(group[0].cause.split()), node=nodes, remedy=group[0].remedy))


def _some(group: Sequence[OnnxOpsError]) -> str:
    named, others = group[:_NAMED_IN_A_LINE], len(group) - _NAMED_IN_A_LINE
    return ", ".join(str(x.node) for x in named) + (f" and {others} more" if others > 0 else "")


def _counts(operators: Mapping[str, Sequence[OnnxOpsError]]) -> str:
    return ", ".join(f"{len(group)} {operator}" for operator, group in operators.items())
