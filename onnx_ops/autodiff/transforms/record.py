"""The record, in the metadata of a JVP, Jacobian or per-sample file, of what it added."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal, get_args

import onnx_ir as ir

from onnx_ops.errors import InputError

METADATA_KEY = "onnx_ops.derivative"

Kind = Literal["jvp", "jacobian", "per-sample gradient"]


@dataclass(frozen=True)
class DerivativeRecord:
    """`of` and `wrt` map the names of tensors to those of what was added for them.

    | `kind` | `of` | `wrt` |
    | jvp | the tangent's output | the tangent's input |
    | jacobian | `None` | the Jacobian's output |
    | per-sample gradient | the cotangent's input, or `None` for losses | the gradient's output |

    Results for each sample have `sample_axes`: the axis of the samples in each of `of`, and in each
    of `wrt` of which a sample gets only its own rows. It is `None` where other axes are merged in
    front of them. With `samples_mix`, there is no proof that the samples stay apart. `mode` is a
    Jacobian's.
    """

    kind: Kind
    of: dict[str, str | None]
    wrt: dict[str, str]
    sample_axes: dict[str, int | None] = field(default_factory=dict)
    samples_mix: bool = False
    mode: str | None = None

    @property
    def inputs(self) -> list[str]:
        return list(filter(None, (self.wrt if self.kind == "jvp" else self.of).values()))

    @property
    def outputs(self) -> list[str]:
        return list(filter(None, (self.of if self.kind == "jvp" else self.wrt).values()))

    def as_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps(asdict(self))}

    @staticmethod
    def read(metadata: Mapping[str, str]) -> DerivativeRecord | None:
        if METADATA_KEY not in metadata:
            return None
        try:
            fields = json.loads(metadata[METADATA_KEY])
            of, wrt, axes = (dict(fields[key]) for key in ("of", "wrt", "sample_axes"))
            is_sound = fields["kind"] in get_args(Kind) and axes.keys() <= {*of, *wrt}
            is_sound &= all(isinstance(axis, int | None) for axis in axes.values())
            if is_sound and of and wrt:
                samples_mix = bool(fields["samples_mix"])
                return DerivativeRecord(fields["kind"], of, wrt, axes, samples_mix, fields["mode"])
        except (ValueError, KeyError, TypeError):
            pass
        raise InputError(f"the metadata entry {METADATA_KEY!r} is damaged")

    @staticmethod
    def of_model(model: ir.Model) -> DerivativeRecord | None:
        """As `read`, but the model must have all that the record names."""
        if (record := DerivativeRecord.read(model.metadata_props)) is None:
            return None
        graph = model.graph
        demands: list[tuple[Iterable[str], Iterable[ir.Value]]] = [
            ([*record.of, *record.outputs], graph.outputs),
            (record.inputs, graph.inputs),
            (record.wrt, ir.convenience.create_value_mapping(graph).values()),
        ]
        for names, present in demands:
            if absent := set(map(str, names)).difference(x.name for x in present):
                raise InputError(
                    f"its metadata entry {METADATA_KEY!r} names {min(absent)!r}, which it lacks",
                    remedy="Export it again, or remove that entry",
                )
        return record
