"""Einsum, whose gradients are Einsums too."""

from onnx_ops.autodiff.broadcasting import unbroadcast
from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.autodiff.rules._pointwise import indicator
from onnx_ops.autodiff.walk import wanted
from onnx_ops.graph import Node, Tensor, arange, op
from onnx_ops.graph.shapes.einsum import spelt_out

Term = tuple[str, Tensor]


@vjp("Einsum")
def einsum(node: Node, g: Tensor) -> Gradients:
    labels, result = spelt_out(node.attr("equation"), [x.rank for x in node.operands])
    terms = list(zip(labels, node.operands, strict=True))
    return [
        _operand_gradient(term, [(result, g), *terms[:index], *terms[index + 1 :]])
        if wanted(term[1])
        else None
        for index, term in enumerate(terms)
    ]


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
    return op.Einsum(*(x for _, x in terms), equation=equation)


def _counting_along(x: Tensor, axis: int) -> Tensor:
    return arange(x.size(axis)).unsqueeze(*range(1, x.rank - axis))
