"""Turn proven sizes back into tensors."""

from collections.abc import Iterable

from onnx_ops.graph.builder import op
from onnx_ops.graph.helpers import assume_shape, count_of
from onnx_ops.graph.nodes import Node, Size, Tensor
from onnx_ops.graph.shapes.symbols import Dim, Symbol, product
from onnx_ops.graph.shapes.tensor_info import TensorInfo

# Where sizes are only compared, a dynamic axis counts as this long.
TYPICAL_LENGTH = 64


class SizeTable:
    """Reads a symbol's value from the first of `tensors` that has it in its shape."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._places: dict[Dim, tuple[Tensor, int]] = {}
        for tensor in tensors:
            for axis, dim in enumerate(tensor.facts.shape or ()):
                self._places.setdefault(dim, (tensor, axis))

    def __contains__(self, dim: Dim) -> bool:
        if isinstance(dim, int) or dim in self._places:
            return True
        return all(factor in self._places for factor in dim.factors)

    def __getitem__(self, dim: Dim) -> Size:
        if isinstance(dim, int):
            return dim
        if dim in self._places:
            tensor, axis = self._places[dim]
            return tensor.size(axis)
        return count_of([dim.coefficient, *(self[factor] for factor in dim.factors)])


def dim_of(size: Size) -> Dim:
    """What is proven of a size that is an integer or a 0-D tensor."""
    if isinstance(size, int):
        return size
    known = None if size.facts.known is None else size.facts.known.item()
    return known if isinstance(known, int | Symbol) else Symbol()


def estimate(dims: Iterable[Dim], dynamic: int = TYPICAL_LENGTH) -> int:
    """The product of `dims`, if each dynamic axis has the length `dynamic`."""
    total = product(dims)
    if isinstance(total, int):
        return total
    return int(total.coefficient * dynamic ** len(total.factors))


def with_facts(x: Tensor, facts: TensorInfo) -> Tensor:
    """`x`, with all that is known of a tensor that has the same value."""
    result = op.Identity(x)
    result.facts = facts
    return result


def is_guard(x: Tensor) -> bool:
    """Whether it is the literal 0 that `graph.fails_if` reshapes, whatever that checks."""
    while x.node is not None and x.node.op_type in ("Identity", "ReduceSum"):
        x = x.node.input
    if x.node is None or x.node.op_type != "Reshape" or (zero := x.node.input.constant) is None:
        return False
    return bool(zero.tolist() == [0])


def with_checked_sizes(node: Node) -> list[Tensor] | None:
    """A rewrite that gives a file's checked cotangent or tangent its proven shape again."""
    if node.op_type != "Reshape" or not node.attr("allowzero"):
        return None
    if (total := node.operands[1].node) is None or total.op_type != "Add":
        return None
    sizes, zero = total.operands
    if sizes.facts.known is None or not is_guard(zero):
        return None
    dims = sizes.facts.known.tolist()
    if all(isinstance(dim, Symbol) or (dim is not None and dim >= 0) for dim in dims):
        return [assume_shape(node.output, tuple(dims))]
    return None
