"""Einsum, whose gradients are Einsums too."""

import string
from collections import Counter

from onnx_ops.autodiff.broadcasting import unbroadcast
from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.autodiff.rules._pointwise import indicator
from onnx_ops.autodiff.walk import wanted
from onnx_ops.graph import Node, Tensor, arange, op
from onnx_ops.graph.helpers import assume_shape
from onnx_ops.graph.shapes.symbols import broadcast, unknown

Term = tuple[str, Tensor]


@vjp("Einsum")
def einsum(node: Node, g: Tensor) -> Gradients:
    labels, result = _spelt_out(node)
    terms = list(zip(labels, node.operands, strict=True))
    return [
        _operand_gradient(term, [(result, g), *terms[:index], *terms[index + 1 :]])
        if wanted(term[1])
        else None
        for index, term in enumerate(terms)
    ]


def _spelt_out(node: Node) -> tuple[list[str], str]:
    """One letter for each axis of each operand and of the result, with no ellipsis."""
    equation = node.attr("equation").replace(" ", "")
    left, arrow, result = equation.partition("->")
    if not arrow:
        once = [letter for letter, n in Counter(left).items() if n == 1 and letter.isalpha()]
        result = "..." + "".join(sorted(once))
    terms = left.split(",")
    hidden = [
        x.rank - len(term.replace("...", "")) for term, x in zip(terms, node.operands, strict=True)
    ]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    batch = spare[: max(hidden)]
    labels = [
        term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, hidden, strict=True)
    ]
    return labels, result.replace("...", batch)


def _operand_gradient(term: Term, others: list[Term]) -> Tensor:
    """`others` starts with the cotangent."""
    labels, x = term
    shared = [a for a in dict.fromkeys(labels) if any(a in other for other, _ in others)]
    g = _contract(others, "".join(shared))
    firsts = {labels.index(letter) for letter in shared}
    g = g.unsqueeze(*(axis for axis in range(x.rank) if axis not in firsts))
    # Any axis of length 1 is broadcast, in this operand or in the others.
    if g.shape != x.shape:
        g = unbroadcast(op.Expand(g, op.Shape(x)), x)
    for axis, letter in enumerate(labels):
        if (first := labels.index(letter)) != axis:
            g = g * indicator(op.Equal(_counting_along(x, first), _counting_along(x, axis)), g)
    return g


def _contract(terms: list[Term], result: str) -> Tensor:
    equation = ",".join(labels for labels, _ in terms) + "->" + result
    blind = [assume_shape(x, unknown(x.rank)) for _, x in terms]
    # ONNX's shape inference takes a letter's first size, even if that is a broadcast 1.
    shape = [
        broadcast([(x.shape[labels.index(letter)],) for labels, x in terms if letter in labels])[0]
        for letter in result
    ]
    return assume_shape(op.Einsum(*blind, equation=equation), tuple(shape))


def _counting_along(x: Tensor, axis: int) -> Tensor:
    return arange(x.size(axis)).unsqueeze(*range(1, x.rank - axis))
