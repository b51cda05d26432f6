"""What `torch.onnx.export(dynamo=True)` records about parameters, and about who reads them."""

import re
from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnx_ops.graph.weights.readers import NORMS, RECURRENT, WITH_BIAS, Reader, Stored, attribute_of

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_CALL = re.compile(r"%(\w+) .*?target=(?:torch\.ops\.aten\.)?(\w+).*?\(args = \((.*)\), kwargs")
# After their input, these take a weight, a bias and perhaps statistics, or None for each.
_LAYER = re.compile(r"linear|conv.*|.*(layer|group|batch|instance|rms)_norm.*")
_FILLED = re.compile(r"(new_)?(ones|zeros|full|scalar_tensor)(_like)?(_\d+)?")

# The parameters or buffers that a tensor stands for: none for a literal, and `None` if unknown.
Targets = tuple[str, ...] | None


class _Call(NamedTuple):
    """The call in PyTorch's graph that a node came from. `arguments` are tensors, or "None"."""

    name: str
    function: str
    arguments: list[str]


class TorchRecords:
    """`kinds` says of each tensor of the module whether it is a PARAMETER, a BUFFER or else."""

    def __init__(self, graph: ir.Graph) -> None:
        signature = graph.metadata_props.get(_SIGNATURE, "")
        rows = re.findall(r"(\w+): (\w+) target='([^'\n]*)'", signature)
        self.kinds: dict[str, str] = {target: kind for _, kind, target in rows}
        self._targets: dict[str, str] = {argument: target for argument, _, target in rows}
        self._calls: dict[ir.Node, _Call] = {}
        for node in graph.all_nodes() if rows else ():
            if found := _CALL.match(node.metadata_props.get("pkg.torch.onnx.fx_node", "")):
                arguments = [x.lstrip("%") for x in re.findall(r"%\w+|\bNone\b", found[3])]
                self._calls[node] = _Call(found[1], found[2], arguments)
        self._computed = {call.name for call in self._calls.values()}
        self._computed.update(re.findall(r"(\w+): USER_INPUT", signature))

    def made_from(self, value: ir.Value) -> Targets:
        """What the record of an initializer says. Of merged ones, it speaks of only the first."""
        if self.kinds and _FOLDED_FROM in value.metadata_props:
            sources = re.findall(r"'([^']*)'", value.metadata_props[_FOLDED_FROM])
            return tuple(source for source in sources if source in self.kinds)
        return (str(value.name),) if value.name in self.kinds else None

    def targets(self, stored: Stored) -> Targets:
        read = [x for reader in stored.readers if (x := self.read_at(reader)) is not None]
        own = None if stored.split else self.made_from(stored.value)
        return read[0] if read and not own and (read[0] or own is None) else own

    def kinds_of(self, stored: Stored) -> set[str] | None:
        """The kinds that a tensor was made from: none for a literal, and `None` if unknown."""
        if _KIND in stored.value.metadata_props and not stored.split:
            return {stored.value.metadata_props[_KIND]}
        targets = self.targets(stored)
        return None if targets is None else {self.kinds[target] for target in targets}

    def read_at(self, reader: Reader) -> Targets:
        """What PyTorch passed where a node now reads an initializer."""
        node, index = reader
        if (call := self._calls.get(node)) is None:
            return None
        if node.op_type in RECURRENT:
            return self._of_recurrence(reader, call)
        if _LAYER.fullmatch(call.function):
            return self._of_layer(reader, call)
        passed = [self._targets[x] for x in call.arguments if x in self._targets]
        if call.function == "addmm" and len(passed) == 2:
            return (passed[attribute_of(reader) != "bias"],)
        stored = [i for i, x in enumerate(node.inputs) if x is not None and _is_stored_float(x)]
        if passed:
            is_clear = len(passed) == len(stored) and index in stored
            return (passed[stored.index(index)],) if is_clear else None
        folded = [x for x in call.arguments if x != "None" and x not in self._computed]
        if all(map(_FILLED.fullmatch, folded)):
            # An optimiser's fusion keeps the record of only one of the nodes.
            return None if attribute_of(reader) else ()
        return self._folded_into(node, "") if len(folded) == 1 else None

    def _folded_into(self, node: ir.Node, suffix: str) -> Targets:
        """The one parameter of the node's module that can have become a folded argument."""
        unseen = [x for x in self._unseen.get(_module_of(node), []) if x.endswith(suffix)]
        return (unseen[0],) if len(unseen) == 1 else None

    def is_whole(self, reader: Reader) -> bool:
        """Whether a parameter itself was passed there, and not a slice or a function of it."""
        call, targets = self._calls.get(reader.node), self.read_at(reader)
        passed = {self._targets.get(x) for x in call.arguments} if call else set()
        return targets is not None and passed.issuperset(targets)

    def lost_bias(self, reader: Reader) -> bool:
        """Whether the layer had a bias, which the exporter dropped because it was zero."""
        node, call = reader.node, self._calls.get(reader.node)
        if call is None or node.op_type not in WITH_BIAS or any(node.inputs[2:]):
            return False
        is_layer = re.fullmatch(r"linear|addmm|conv.*", call.function)
        return bool(is_layer) and sum(x in self._targets for x in call.arguments) == 2

    def _of_layer(self, reader: Reader, call: _Call) -> Targets:
        node, index = reader
        if "group_norm" in call.function and node.op_type == "InstanceNormalization":
            return ()
        if node.op_type in NORMS | WITH_BIAS:
            position = index
        elif node.op_type in ("MatMul", "Transpose", "Mul", "Add"):
            position = 2 if node.op_type == "Add" else 1
        else:
            return None
        argument = call.arguments[position] if position < len(call.arguments) else "None"
        if argument in self._targets:
            return (self._targets[argument],)
        if "norm" in call.function and node.op_type in WITH_BIAS:  # folded into the layer before
            return None
        if argument == "None":
            return ()
        return self._folded_into(node, "bias" if position == 2 else "weight")

    def _of_recurrence(self, reader: Reader, call: _Call) -> Targets:
        if reader.idx in (5, 6):
            return None
        part = {1: "weight_ih", 2: "weight_hh", 3: "bias_[ih]h"}.get(reader.idx)
        pattern = f"{part}_l{self._depths[reader.node]}(_reverse)?$"
        passed = (self._targets.get(x, "") for x in call.arguments)
        return tuple(target for target in passed if re.search(pattern, target)) or None

    def tied_name(self, reader: Reader) -> str | None:
        """The reading module's own name for a parameter that is recorded under another's."""
        module = _module_of(reader.node)
        name = f"{module}.{attribute_of(reader)}"
        return name if name in self._unseen.get(module, []) else None

    @cached_property
    def doubled(self) -> set[ir.Node]:
        """Layers that also stand for a twin, which had equal parameters and the same input."""
        found: set[ir.Node] = set()
        for node, call in self._calls.items() if self._unseen else ():
            lost = {_function(x) for x in call.arguments if x not in self._computed}
            makers = [x.producer() for x in node.inputs if x is not None]
            for maker in makers:
                made = None if maker is None else self._calls.get(maker)
                if made is None or made.name == call.name or _function(made.name) not in lost:
                    continue
                if makers.count(maker) > call.arguments.count(made.name):
                    while maker and len(maker.inputs) == 1 and maker.inputs[0]:  # an activation
                        maker = maker.inputs[0].producer()
                    found.update([maker] if maker else [])
        return found

    @cached_property
    def _depths(self) -> dict[ir.Node, int]:
        """Which layer of its stack each recurrent node is."""
        seen, depths = Counter[str](), {}
        for node, call in self._calls.items():
            if node.op_type in RECURRENT:
                depths[node] = seen[call.name]
                seen[call.name] += 1
        return depths

    @cached_property
    def _unseen(self) -> dict[str | None, list[str]]:
        """By module, the tensors that no node's record mentions."""
        passed = {x for call in self._calls.values() for x in call.arguments}
        unseen: dict[str | None, list[str]] = defaultdict(list)
        for argument, target in self._targets.items():
            if argument not in passed:
                unseen[target.rpartition(".")[0]].append(target)
        return unseen


def _function(call: str) -> str:
    return re.sub(r"_\d+$", "", call)


def _module_of(node: ir.Node) -> str | None:
    scopes = re.findall(r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
    return scopes[-2] if len(scopes) > 1 else None


def _is_stored_float(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.dtype.is_floating_point()
