"""The axes of an Einsum's operands and result."""

import string
from collections import Counter, defaultdict
from collections.abc import Sequence

from onnx_ops.graph.shapes.symbols import Shape, broadcast


def spelt_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """One letter for each axis of each operand and of the result, with no ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = [letter for letter, n in Counter(left).items() if n == 1 and letter.isalpha()]
        result = "..." + "".join(sorted(once))
    terms = left.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    batch = spare[: max(hidden)]
    labels = [
        term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, hidden, strict=True)
    ]
    return labels, result.replace("...", batch)


def sources_of_axes(equation: str, shapes: Sequence[Shape]) -> dict[str, list[tuple[int, int]]]:
    """For each letter of the result, in order, the (operand, axis) pairs that broadcast to it."""
    labels, result = spelt_out(equation, [len(shape) for shape in shapes])
    places = defaultdict(list)
    for operand, letters in enumerate(labels):
        for axis, letter in enumerate(letters):
            places[letter].append((operand, axis))
    return {letter: places[letter] for letter in result}


def result_shape(equation: str, shapes: Sequence[Shape]) -> Shape:
    return tuple(
        broadcast([(1,), *((shapes[operand][axis],) for operand, axis in places)])[0]
        for places in sources_of_axes(equation, shapes).values()
    )
