"""Tell apart the tensors that an exporter stored once because their values were equal."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property

import onnx_ir as ir

from onnx_ops.graph.nodes import Node, Tensor, ancestors
from onnx_ops.graph.reading.imported import Imported
from onnx_ops.graph.substitute import Copier
from onnx_ops.graph.weights.names import is_generated, module_of, scope_of
from onnx_ops.graph.weights.origin import Split
from onnx_ops.graph.weights.readers import (
    NORMS,
    Reader,
    Stored,
    attribute_of,
    consumers,
    kernel_of,
    readers_of,
)
from onnx_ops.graph.weights.torch_records import TorchRecords
from onnx_ops.graph.weights.values import is_uniform

_KEPT = "several layers read it and train it as one, but the exporter may have merged equal tensors"
_PARTED = "it trains apart from an equal tensor, but the two may have been one"

# The readers of each tensor that one stored value holds, by whatever identifies that tensor.
Groups = dict[Hashable, list[Reader]]


class Separator:
    """Finds the tensors in each stored value of `model`."""

    def __init__(self, model: Imported, records: TorchRecords) -> None:
        self._model, self._records, graph = model, records, model.source.graph
        self._inputs, self._numbers = set(model.inputs), Counter[str]()
        self._markers = set() if records.kinds else set(filter(self._marks_a_merge, graph))
        self._cloned = set(self._cloned_modules())

    def separate(self, name: str, value: ir.Value) -> list[Stored]:
        """The tensor that keeps the name and the storage, and then the others."""
        owner, tensor = Stored(name, value, readers_of(value)), self._model.tensors[name]
        if tensor.data is None or not tensor.is_float or not tensor.data.size:
            return [owner]
        if any(reader.node in self._records.doubled for reader in owner.readers):
            owner.doubt = "it may stand for a twin too, as the exporter merged two equal layers"
        if any(map(self._records.lost_bias, owner.readers)):
            owner.doubt = "its layer's bias cannot train, as the exporter dropped it for being zero"
        if any(reader.node in self._markers for reader in owner.readers):
            parts = self._by_markers(owner, is_uniform(tensor.data))
        elif len(owner.readers) < 2 or not value.is_initializer():
            return [owner]
        elif self._records.kinds:
            parts = self._by_records(owner, is_uniform(tensor.data))
        else:
            parts = self._by_layers(owner) if not self._markers and is_uniform(tensor.data) else []
        movable = [x for x in parts if all(self._can_move(r, tensor) for r in x.readers)]
        if len(movable) < len(parts):
            owner.doubt = _KEPT
        for part in movable:
            places = tuple((_first_output(node), index) for node, index in part.readers)
            part.split = Split(part.name, places)
        moved = {reader for part in movable for reader in part.readers}
        owner.readers = [reader for reader in owner.readers if reader not in moved]
        return [owner, *movable]

    def _by_records(self, owner: Stored, uniform: bool) -> list[Stored]:
        groups: dict[tuple[str, ...] | None, list[Reader]] = defaultdict(list)
        for reader in owner.readers:
            groups[self._records.read_at(reader)].append(reader)
        unknown, own = groups.pop(None, []), self._records.made_from(owner.value)
        if uniform and own and unknown and (groups or len(unknown) > 1):
            owner.doubt = _KEPT
        for readers in groups.values() if uniform else ():
            if sum(not self._records.is_whole(reader) for reader in readers) > 1:
                owner.doubt = _KEPT
        if own not in groups and not (own and unknown):
            own = next(iter(groups), None)
        return [
            Stored(self._free(key[0] if key else "literal", owner), owner.value, readers)
            for key, readers in groups.items()
            if key != own
        ]

    def _by_markers(self, owner: Stored, uniform: bool) -> list[Stored]:
        """The legacy exporter keeps the name of each merged tensor, on an Identity node."""
        marked = [reader for reader in owner.readers if reader.node in self._markers]
        direct = list(consumers(x for x in owner.readers if x.node not in self._markers))
        named = [x for x in marked if not is_generated(_first_output(x.node))]
        if not uniform and (tied := [x for x in named if _is_head_of(direct, x)]):
            owner.doubt, named = _KEPT, [x for x in named if x not in tied]
        parts = [Stored(_first_output(x.node), owner.value, [x]) for x in named]
        # A folded tensor has lost its name, and each call of its module folds it again.
        folded = {
            marker: reader
            for marker in marked
            if is_generated(_first_output(marker.node))
            for reader in list(consumers([marker]))[:1]
        }
        readers = [*direct[:1], *folded.values()]
        layers = _layers(readers)
        own = layers[direct[0]] if direct else None
        groups: Groups = defaultdict(list)
        for marker, reader in folded.items():
            if layers[reader] == own:
                continue
            if uniform or self._is_cloned(scope_of(reader.node)):
                groups[layers[reader]].append(marker)
            elif is_generated(owner.name):
                owner.doubt = _KEPT
        scopes = Counter(scope_of(reader.node) for reader in readers)
        for markers in groups.values():
            reader = folded[markers[0]]
            is_clear = scopes[scope_of(reader.node)] == 1 or kernel_of(reader) is not None
            name = _first_output(markers[0].node)
            parts.append(Stored(name, owner.value, markers, doubt=None if is_clear else _PARTED))
        return parts

    def _by_layers(self, owner: Stored) -> list[Stored]:
        """An optimiser that merges tensors leaves no record, so only their readers can tell."""
        layers = _layers(owner.readers)
        attributes = {attribute_of(reader) for reader in owner.readers}
        is_certain = len(attributes) > 1 and bool(attributes & {"running_mean", "running_var"})
        if len(set(layers.values())) < 2 or attributes == {None}:
            return []
        are_norms = all(x.node.op_type in NORMS and scope_of(x.node) for x in owner.readers)
        if not is_certain and (not are_norms or is_generated(owner.name)):
            owner.doubt = _KEPT
            return []
        groups: Groups = defaultdict(list)
        for reader in owner.readers:
            groups[layers[reader]].append(reader)
        parts = []
        for readers in list(groups.values())[1:]:
            scope, attribute = scope_of(readers[0].node), attribute_of(readers[0])
            wish = f"{scope}.{attribute}" if scope and attribute else owner.name
            doubt = None if is_certain else _PARTED
            parts.append(Stored(self._free(wish, owner), owner.value, readers, doubt=doubt))
        return parts

    def _marks_a_merge(self, node: ir.Node) -> bool:
        if node.op_type != "Identity" or node.domain or node.outputs[0].is_graph_output():
            return False
        is_pytorch = self._model.source.producer_name == "pytorch"
        if not re.fullmatch(r"Identity_\d+", node.name or "") and (node.name or not is_pytorch):
            return False
        return node.inputs[0] is not None and node.inputs[0].is_initializer()

    def _cloned_modules(self) -> Iterator[str]:
        """Modules made by `deepcopy`, where named tensors are equal and not by chance."""
        for node in self._markers:
            value = node.inputs[0]
            assert value is not None
            names, data = [str(value.name), _first_output(node)], value.const_value
            if data is None or not data.size or not data.dtype.is_floating_point():
                continue
            if not any(map(is_generated, names)) and not is_uniform(data):
                first, second = (name.split(".") for name in names)
                while first and second and first[-1] == second[-1]:
                    del first[-1], second[-1]
                yield from (".".join(first), ".".join(second))

    def _is_cloned(self, scope: str | None) -> bool:
        path = (scope or "").split(".")
        return any(".".join(path[: end + 1]) in self._cloned for end in range(len(path)))

    def _can_move(self, reader: Reader, tensor: Tensor) -> bool:
        """Not so for a graph input, in a subgraph, or in a node that was read as several."""
        if reader.node.graph is not self._model.source.graph or tensor in self._inputs:
            return False
        made = self._model.tensors.get(_first_output(reader.node))
        node = None if made is None else made.node
        return (
            node is not None
            and node.op_type == reader.node.op_type
            and node.optional(reader.idx) is tensor
        )

    @cached_property
    def _taken(self) -> set[str]:
        nodes = self._model.source.graph.all_nodes()
        return {*self._model.tensors, *(str(x.name) for node in nodes for x in node.outputs)}

    def _free(self, wish: str, owner: Stored) -> str:
        name = wish = f"{owner.name}/{wish}" if wish == "literal" else wish
        while name in self._taken:
            self._numbers[wish] += 1
            name = f"{wish}_{self._numbers[wish]}"
        self._taken.add(name)
        return name


def _first_output(node: ir.Node) -> str:
    return next((value.name for value in node.outputs if value.name), "")


def _is_head_of(table_readers: Sequence[Reader], marker: Reader) -> bool:
    """An output layer that equals the embedding is tied to it far more often than copied."""
    is_table = any(reader.node.op_type == "Gather" for reader in table_readers)
    return is_table and any(x.node.op_type in ("MatMul", "Gemm") for x in consumers([marker]))


def _layers(readers: Sequence[Reader]) -> dict[Reader, Hashable]:
    """A key for each reader, which those share that are one layer in several calls."""
    scopes, seen = {scope_of(reader.node) for reader in readers}, Counter[Hashable]()
    keys: dict[Reader, Hashable] = {}
    for reader in readers:
        node, index = reader
        if (scope := scope_of(node)) is not None:
            keys[reader] = module_of(scope, scopes), node.op_type, index, seen[scope, index]
            seen[scope, index] += 1
        elif (kernel := kernel_of(reader)) is not None:
            maker = kernel.producer()
            keys[reader] = maker.inputs[0] if maker and maker.op_type == "Identity" else kernel
        else:
            keys[reader] = reader
    return keys


def with_splits(model: Imported, stored: Sequence[Stored]) -> Imported:
    """`model` with a stored tensor of its own for each that shares a value with another."""
    shared = {x.value for x in stored if x.split}
    if not shared:
        return model
    storage = {x.value: model.tensors[x.name] for x in stored if not x.split}
    own = {
        x.name: Tensor(like.facts, name=model.prefix + x.name, data=like.data)
        for x in stored
        if x.value in shared and (like := storage[x.value]) is not None
    }
    moved: dict[Node | None, dict[int, Tensor]] = defaultdict(dict)
    for split in filter(None, (x.split for x in stored)):
        for output, index in split.readers:
            moved[model.tensors[output].node][index] = own[split.name]
    replaced = {model.tensors[name]: x for name, x in own.items() if name in model.tensors}
    copier = Copier(replaced, stands_in=True)
    for node in ancestors(model.everything):
        inputs = (None if x is None else copier(x) for x in node.inputs)
        copier.copy(node, [moved.get(node, {}).get(i, x) for i, x in enumerate(inputs)])
    result = model.mapped(copier)
    result.tensors |= own
    return result
