"""`inspect`."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from onnx_ops.cli.common import (
    AsJson,
    ModelOrFolder,
    Plugins,
    about,
    load_plugins,
    model_file,
    print_table,
    say,
)

if TYPE_CHECKING:
    from onnx_ops.analysis.inspection import Inspection, Port, Trainability

JSON_FORMAT = 1
_WIDTH, _METADATA_WIDTH = 100, 70


def inspect(model: ModelOrFolder, as_json: AsJson = False, plugins: Plugins = None) -> None:
    """Show a model's inputs, outputs, operators and quantisation, what trains and what blocks."""
    from onnx_ops.analysis.inspection import inspect_model

    load_plugins(plugins)
    with about(model):
        found = inspect_model(model_file(model))
    if as_json:
        say(json.dumps({"format": JSON_FORMAT, **found.as_dict()}, indent=2))
    else:
        _print(found)


def _print(found: "Inspection") -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in found.opsets.items())
    producer = f", written by {found.producer}" if found.producer else ""
    say(f"{found.model}: IR version {found.ir_version}, opsets {opsets}{producer}")
    if found.external_data:
        say(f"External data: {', '.join(found.external_data[:5])}")
    stored = [
        (x.type, x.tensors, f"{x.elements:,}", f"{x.bytes / 1e6:,.2f}") for x in found.storage
    ]
    metadata = [(key, _shortened(value)) for key, value in found.metadata.items()]
    tables: list[tuple[list[str], Sequence[Sequence[object]]]] = [
        (["Input", "Type", "Shape", ""], _port_rows(found.inputs)),
        (["Output", "Type", "Shape", ""], _port_rows(found.outputs)),
        (["Stored", "Tensors", "Elements", "MB"], stored),
        (["Quantisation", "Nodes"], list(found.quantisation.items())),
        (["Metadata", "Value"], metadata),
    ]
    for headings, rows in tables:
        if rows:
            say("")
            print_table(headings, rows)
    counts = ", ".join(f"{name}:{count}" for name, count in found.operators.items())
    say(f"\n{sum(found.operators.values()):,} nodes")
    say(textwrap.fill(counts, _WIDTH, initial_indent="  ", subsequent_indent="  "))
    say("\n" + "\n".join(_training_lines(found.training)))


def _shortened(text: str) -> str:
    return text if len(text) <= _METADATA_WIDTH else f"{text[:_METADATA_WIDTH]}... ({len(text):,})"


def _port_rows(ports: Sequence["Port"]) -> list[tuple[str, ...]]:
    """Many that differ only in a number, as a decoder's caches do, share a row."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for port in ports:
        sizes = ", ".join(str("?" if size is None else size) for size in port.shape or ())
        shape = "" if port.shape is None else f"[{sizes}]"
        key = re.sub(r"\d+", "*", port.name), port.type, shape, "has a default" * port.has_default
        groups.setdefault(key, []).append(port.name)
    return [
        (name, *key[1:])
        for key, names in groups.items()
        for name in (names if len(names) < 4 else [f"{key[0]} ({len(names)} of them)"])
    ]


def _training_lines(found: "Trainability") -> Iterator[str]:
    if found.weights or found.layers or found.of is not None:
        yield f"Trains by default: {found.weights} weights, {found.elements:,} elements"
        yield f"LoRA can adapt: {found.layers} layers"
    if found.summary is None:
        yield f"Nothing blocks the gradient of {found.of!r}"
        return
    if found.blockers:
        weights, layers = len(found.blocked_weights), len(found.blocked_layers)
        yield f"Blocked, for the gradient of {found.of!r}: {weights} weights, {layers} layers"
    yield found.summary if found.blockers else f"It cannot train: {found.summary}"
