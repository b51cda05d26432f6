"""Activity analysis: which tensors vary smoothly with which, so that a gradient links them."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from onnx_ops.graph.nodes import Node, Tensor, ancestors, with_nested
from onnx_ops.graph.overrides import is_overridden

# Operators that are constant almost everywhere, or that read only a shape or a type.
ZERO_GRADIENT = frozenset(
    ("", name)
    for name in (
        "Bernoulli Ceil ConstantOfShape EyeLike Floor Hardmax RandomNormalLike "
        "RandomUniformLike Round SequenceLength Shape Sign Size"
    ).split()
)
# Their integer outputs are levels, which stand for real numbers.
QUANTISERS = frozenset(["QuantizeLinear", "DynamicQuantizeLinear", "BitCast"])
# Their outputs, or all but their first, are indices.
_POSITIONS = ("ArgMax", "ArgMin", "NonZero")
_WITH_POSITIONS = ("MaxPool", "TopK", "Unique")


def is_level(tensor: Tensor) -> bool:
    """Whether its type is one that a gradient passes only as quantised levels."""
    dtype = tensor.facts.dtype
    return dtype is not None and dtype != np.bool_ and (not tensor.is_float or dtype.itemsize < 2)


def _smooth_outputs(
    nodes: Iterable[Node], quantised: set[Tensor]
) -> Iterator[tuple[Node, list[Tensor]]]:
    """Each node with the outputs that a gradient enters it by."""
    for node in nodes:
        outputs = [x for x in node.outputs if x.is_float or x.facts.dtype is None]
        if (node.domain, node.op_type) in ZERO_GRADIENT:
            outputs = outputs if is_overridden(node) else []
        elif node.op_type in QUANTISERS:
            quantised.update(outputs := node.outputs[:1])  # the others are a scale and a zero point
        elif not quantised.isdisjoint(node.sources) and node.op_type not in _POSITIONS:
            values = node.outputs[:1] if node.op_type in _WITH_POSITIONS else node.outputs
            quantised.update(levels := list(filter(is_level, values)))
            outputs += levels
        yield node, outputs


def active_tensors(nodes: Iterable[Node], wrt: Iterable[Tensor]) -> set[Tensor]:
    """`wrt`, and each output of `nodes` that varies smoothly with one of them."""
    active = set(wrt)
    for node, outputs in _smooth_outputs(nodes, set(filter(is_level, active))):
        if not active.isdisjoint(node.sources):
            active.update(outputs)
    return active


def useful_tensors(
    outputs: Iterable[Tensor], through: Callable[[Node, int], bool] = lambda node, index: True
) -> set[Tensor]:
    """`outputs`, and each tensor that one of them varies smoothly with.

    `through(node, index)` says whether to follow that input of a node.
    """
    useful = set(outputs)
    for node, smooth in reversed(list(_smooth_outputs(with_nested(ancestors(useful)), set()))):
        if not useful.isdisjoint(smooth):
            useful.update(output for body in node.bodies for output in body.outputs)
            useful.update(
                x for index, x in enumerate(node.inputs) if x is not None and through(node, index)
            )
    return useful
