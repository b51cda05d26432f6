"""If, Loop, Scan and SequenceMap. Each subgraph arrives as a callable."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_ops.validation.reference.kernels import Call, kernel

Subgraph = Callable[..., tuple[Any, ...]]


@kernel("If")
def branch(call: Call, condition: Any, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    return then_branch() if condition.item() else else_branch()


@kernel("Loop")
def loop(call: Call, limit: Any = None, proceed: Any = None, *states: Any, body: Subgraph) -> Any:
    rows: list[Sequence[Any]] = []
    condition = np.array(True) if proceed is None else proceed
    while (limit is None or len(rows) < limit.item()) and condition.item():
        condition, *results = body(np.array(len(rows), np.int64), condition, *states)
        states = tuple(results[: len(states)])
        rows.append(results[len(states) :])
    return (*states, *_stacked(call, rows, 1 + len(states)))


@kernel("Scan")
def scan(call: Call, *inputs: Any, body: Subgraph) -> Any:
    if call.opset >= 9:
        return _scan(call, inputs, body, "scan_input_directions")
    samples = [_scan(call, x, body, "directions") for x in zip(*inputs[1:], strict=True)]
    return tuple(map(np.stack, zip(*samples, strict=True)))


def _scan(call: Call, inputs: Sequence[Any], body: Subgraph, directions: str) -> tuple[Any, ...]:
    def option(name: str, index: int) -> int:
        return int(call.attrs[name][index]) if call.attrs.get(name) else 0

    count = len(inputs) - call.attrs["num_scan_inputs"]
    states, rows = inputs[:count], []
    scanned = [
        np.moveaxis(x, option("scan_input_axes", i), 0)[:: 1 - 2 * option(directions, i)]
        for i, x in enumerate(inputs[count:])
    ]
    for items in zip(*scanned, strict=True):
        results = body(*states, *map(np.asarray, items))
        states = results[:count]
        rows.append(results[count:])
    stacks = [
        np.moveaxis(
            y[:: 1 - 2 * option("scan_output_directions", i)], 0, option("scan_output_axes", i)
        )
        for i, y in enumerate(_stacked(call, rows, count))
    ]
    return (*states, *stacks)


def _stacked(call: Call, rows: Sequence[Sequence[Any]], first: int) -> list[Any]:
    """The per-step outputs, which start at the body's output `first`."""
    if rows:
        return [np.stack(column) for column in zip(*rows, strict=True)]
    return [
        np.zeros(
            [0, *(dim if isinstance(dim, int) else 0 for dim in value.shape or ())],
            np.float64 if value.dtype is None else value.dtype.numpy(),
        )
        for value in call.attrs["body"].value.outputs[first:]
    ]


@kernel("SequenceMap")
def sequence_map(call: Call, *inputs: Any, body: Subgraph) -> Any:
    rows = [
        body(*(x[index] if isinstance(x, list) else x for x in inputs))
        for index in range(len(inputs[0]))
    ]
    return tuple([row[column] for row in rows] for column in range(call.outputs))
