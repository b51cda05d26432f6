"""The names that weights had in the framework, which exporters and quantisers replace."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from onnx_ops.graph.weights.names import DOTTED, is_generated, module_of, scope_of
from onnx_ops.graph.weights.readers import (
    RECURRENT,
    Reader,
    Stored,
    attribute_of,
    bias_of,
    consumers,
)
from onnx_ops.graph.weights.torch_records import TorchRecords

_QUANTISED = re.compile(r"_(quantized|Q\d|Bnb4)$")


def find_aliases(weights: Sequence[Stored], records: TorchRecords) -> dict[str, tuple[str, ...]]:
    """Other names for each of `weights`: from PyTorch's records, or else from its readers'."""
    if records.kinds:
        found = {x.name: [*_recorded(x, records)] for x in weights}
    else:
        paths = _module_paths(weights)
        found = {x.name: [*dict.fromkeys(_implied(x, paths))] for x in weights}
        claims = Counter([*found, *(name for names in found.values() for name in names)])
        for name, guesses in found.items():
            # Where two tensors would get one name, only their module is certain.
            found[name] = [
                x if claims[x] == 1 else f"{x.rpartition('.')[0]}.{name}" for x in guesses
            ]
    return {
        name: tuple(x for x in dict.fromkeys(names) if x != name) for name, names in found.items()
    }


def _recorded(stored: Stored, records: TorchRecords) -> Iterator[str]:
    yield from records.targets(stored) or ()
    yield from filter(None, map(records.tied_name, consumers(stored.readers)))


def _module_paths(weights: Sequence[Stored]) -> dict[str, str]:
    """The full paths of scopes. A scope lacks each container that was not itself called."""
    paths: dict[str, str] = {}
    for stored in weights:
        if not DOTTED.match(stored.name) or is_generated(stored.name):
            continue
        for reader in list(consumers(stored.readers))[:1]:
            scope, path = (scope_of(reader.node) or "").split("."), stored.name.split(".")[:-1]
            while scope and path and scope[-1] == path[-1]:
                paths.setdefault(".".join(scope), ".".join(path))
                del scope[-1], path[-1]
    return paths


def _full_path(module: str, paths: Mapping[str, str]) -> str:
    known = module
    while known and known not in paths:
        known = known.rpartition(".")[0]
    return paths.get(known, "") + module[len(known) :]


def _implied(stored: Stored, paths: Mapping[str, str]) -> Iterator[str]:
    plain = _QUANTISED.sub("", stored.name)
    # onnxruntime-genai writes `q_proj.MatMul.weight`.
    if DOTTED.match(plain) and not is_generated(plain) and ".MatMul." not in plain:
        yield from [plain] if plain != stored.name else []
        return
    readers = list(consumers(stored.readers))
    scopes = {scope_of(reader.node) for reader in readers}
    for reader in readers:
        if sibling := _beside_its_bias(reader):
            yield sibling
        elif scope := scope_of(reader.node):
            attributes = _attributes(reader, is_generated(plain))
            if not attributes and is_generated(plain):
                attributes = [stored.name]
            module = _full_path(module_of(scope, scopes), paths)
            yield from (f"{module}.{attribute}" for attribute in attributes)


def _beside_its_bias(reader: Reader) -> str | None:
    """A bias keeps its name, and that has the whole path, which a node's name may lack."""
    if (bias := bias_of(reader)) is None or scope_of(bias.node) != scope_of(reader.node):
        return None
    value = bias.node.inputs[bias.idx]
    found = re.fullmatch(r"([\w.]+[._])bias", value.name or "") if value else None
    return found and f"{found[1]}weight"


def _attributes(reader: Reader, is_folded: bool) -> list[str]:
    node, index = reader
    if node.op_type in RECURRENT and index in (1, 2, 3):
        depth = re.search(r"_(\d+)$", node.name or "")
        is_both = node.attributes.get_string("direction") == "bidirectional"
        return [
            f"{part}_l{depth[1] if depth else 0}{direction}"
            for part in [["weight_ih"], ["weight_hh"], ["bias_ih", "bias_hh"]][index - 1]
            for direction in ["", "_reverse"][: 1 + is_both]
        ]
    if is_folded and (attribute := _of_group_norm(reader)):
        return [attribute]
    return [attribute] if (attribute := attribute_of(reader)) else []


def _of_group_norm(reader: Reader) -> str | None:
    """GroupNorm is written as InstanceNormalization, Reshape, Mul and Add."""
    before = {"Mul": ["Reshape"], "Add": ["Mul", "Reshape"]}.get(reader.node.op_type)
    if before is None:
        return None
    node: ir.Node | None = reader.node
    for op_type in [*before, "InstanceNormalization"]:
        node = node.inputs[0].producer() if node and node.inputs[0] else None
        if node is None or node.op_type != op_type:
            return None
    return "weight" if reader.node.op_type == "Mul" else "bias"
