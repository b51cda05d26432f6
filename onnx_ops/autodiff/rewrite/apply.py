"""Rewrite a forward pass, before it is differentiated, into one with a cheaper gradient.

Values stay the same up to rounding. The graph is changed in place and only for the given `wrt`,
so it must be the caller's own, such as one that it has just imported.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from onnx_ops.autodiff.rewrite.patterns import Match, Matcher
from onnx_ops.autodiff.rewrite.rewrites import REWRITES
from onnx_ops.graph import Node, Tensor, op
from onnx_ops.graph.control import as_list
from onnx_ops.graph.nodes import ancestors, name_prefix, next_serial, setting


def rewrite_for_gradient(outputs: Iterable[Tensor], wrt: Sequence[Tensor]) -> None:
    outputs = list(outputs)
    nodes = ancestors(outputs)
    matcher = Matcher(nodes, outputs, wrt)
    for node in nodes:
        if node.output not in matcher.varying or node.output.facts.dtype != np.float32:
            continue
        since = next_serial()
        with setting(name_prefix, f"{node.label}/"):
            replaced = next(_replacements(node, matcher), None)
        if replaced is not None:
            _replace(node, *replaced, since, matcher)


def _replacements(node: Node, matcher: Matcher) -> Iterator[tuple[Match, list[Tensor]]]:
    for pattern, rewrite in REWRITES.get(node.op_type, []):
        found = matcher.match(pattern, node.output)
        if found is None or any(x.facts.shape is None for old in found.nodes for x in old.operands):
            continue
        if (result := rewrite(node, found, matcher)) is not None:
            yield found, as_list(result)


def _replace(node: Node, found: Match, results: list[Tensor], since: int, matcher: Matcher) -> None:
    """Let new nodes, in the old node's place in the order, make the old node's outputs."""
    results = [op.Identity(x) if len(results) > 1 else x for x in results]
    made = ancestors(results, lambda new: new.serial > since)
    for old in found.nodes:
        matcher.forget(old)
    for count, new in enumerate(made, 1):
        new.serial = node.serial - 1 + count / len(made)
        new.opset = max(new.opset, node.opset)
        matcher.note(new)
    for tensor, result in zip(node.outputs, results, strict=False):
        assert result.node is not None
        tensor.node, result.node.outputs[0] = result.node, tensor
    if len(results) == 1 and node.output.node is not None:
        node.output.node.name = node.name
