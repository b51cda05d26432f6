"""The record, in the metadata of a JVP, Jacobian or per-sample file, of what it added."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal, get_args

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
    front of them. `mode` is a Jacobian's.
    """

    kind: Kind
    of: dict[str, str | None]
    wrt: dict[str, str]
    sample_axes: dict[str, int | None] = field(default_factory=dict)
    mode: str | None = None

    def as_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps(asdict(self))}

    @staticmethod
    def read(metadata: Mapping[str, str]) -> DerivativeRecord | None:
        if METADATA_KEY not in metadata:
            return None
        try:
            fields = json.loads(metadata[METADATA_KEY])
            of, wrt, axes = (dict(fields[key]) for key in ("of", "wrt", "sample_axes"))
            is_sound = fields["kind"] in get_args(Kind) and of and wrt
            if is_sound and all(isinstance(axis, int | None) for axis in axes.values()):
                return DerivativeRecord(fields["kind"], of, wrt, axes, fields["mode"])
        except (ValueError, KeyError, TypeError):
            pass
        raise InputError(f"the metadata entry {METADATA_KEY!r} is damaged")
