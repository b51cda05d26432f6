"""ONNX's own inference for one node. A model repeats its layers, so the answers are remembered."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnx_ops.errors import GraphError
from onnx_ops.graph.schemas import onnx_attribute, spelling
from onnx_ops.graph.shapes.symbols import Dim, Symbol
from onnx_ops.graph.shapes.tensor_info import TensorInfo, facts_of_type

_MOST_REMEMBERED = 2**14

# For each question, the inputs' symbols in the order of their appearance, and the answer.
_answers: dict[Hashable, tuple[list[Symbol], list[TensorInfo]]] = {}


def onnx_inference(
    schema: OpSchema,
    opset: int,
    attrs: Mapping[str, Any],
    inputs: Sequence[TensorInfo | None],
    n: int,
) -> list[TensorInfo]:
    """What ONNX infers of the `n` outputs. Raises `GraphError` if it finds the node invalid."""
    given = [facts for facts in inputs if facts is not None]
    if any(facts.container is not None for facts in given):
        return _ask_onnx(schema, opset, attrs, inputs, n)
    symbols = [*{dim: None for x in given for dim in x.shape or () if isinstance(dim, Symbol)}]
    places = {symbol: -1 - index for index, symbol in enumerate(symbols)}

    def pattern(x: TensorInfo) -> Hashable:
        dims = x.shape and tuple(places[d] if isinstance(d, Symbol) else d for d in x.shape)
        return x.dtype, dims, None if x.known is None else spelling(x.constant)

    named = tuple((name, spelling(value)) for name, value in attrs.items())
    question = (schema, opset, named, tuple(x and pattern(x) for x in inputs), n)
    if (answer := _answers.get(question)) is None:
        found = _ask_onnx(schema, opset, attrs, inputs, n)
        neutral = [Symbol() for _ in symbols]  # so that the answer keeps no graph alive
        if len(_answers) >= _MOST_REMEMBERED:
            _answers.clear()
        _answers[question] = neutral, _renamed(found, symbols, neutral)
        return found
    return _renamed(answer[1], answer[0], symbols)


def _renamed(
    outputs: Sequence[TensorInfo], old: list[Symbol], new: list[Symbol]
) -> list[TensorInfo]:
    """`outputs` with `new` symbols for `old` ones, and fresh ones for any others."""
    names = dict(zip(old, new, strict=True))

    def rename(dim: Dim) -> Dim:
        return dim if isinstance(dim, int) else names.get(dim) or Symbol(dim.label)

    return [
        TensorInfo(x.dtype, x.shape and tuple(map(rename, x.shape)), None, x.container)
        for x in outputs
    ]


def _ask_onnx(
    schema: OpSchema,
    opset: int,
    attrs: Mapping[str, Any],
    inputs: Sequence[TensorInfo | None],
    n: int,
) -> list[TensorInfo]:
    given = {f"input_{i}": facts for i, facts in enumerate(inputs) if facts is not None}
    node = onnx.NodeProto(
        op_type=schema.name,
        domain=schema.domain,
        input=["" if facts is None else f"input_{i}" for i, facts in enumerate(inputs)],
        output=[f"output_{i}" for i in range(n)],
    )
    names: dict[Symbol, str] = {}
    types = {name: facts.type_proto(names) for name, facts in given.items()}
    data = {
        name: onnx.numpy_helper.from_array(value)
        for name, facts in given.items()
        if (value := facts.constant) is not None
    }
    imports = [onnx.helper.make_opsetid(schema.domain, opset)]
    try:
        for name, value in attrs.items():
            node.attribute.append(ir.serde.serialize_attribute(onnx_attribute(name, value, schema)))
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, imports)
    except GraphError:
        raise
    except Exception as error:  # the C++ side raises a dozen unrelated classes
        raise GraphError(str(error).strip().rstrip(".")) from error
    by_name = {name: symbol for symbol, name in names.items()}
    return [facts_of_type(found.get(name, onnx.TypeProto()), by_name) for name in node.output]
