"""The record, in a gradient file's metadata, of which output is the gradient of what."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from onnx_ops.errors import InputError

METADATA_KEY = "onnx_ops.gradient"


@dataclass(frozen=True)
class Manifest:
    """`cotangents` maps each differentiated output to its cotangent's input, or a loss to `None`.

    `gradients` maps a tensor's name to the output with the gradient, for that tensor, of the sum of
    those outputs times their cotangents.
    """

    cotangents: dict[str, str | None]
    gradients: dict[str, str]

    def as_metadata(self) -> dict[str, str]:
        lists: dict[str, list[str | None]] = {
            "of": [*self.cotangents],
            "cotangent": [*self.cotangents.values()],
        }
        fields = {key: names if len(names) > 1 else names[0] for key, names in lists.items()}
        return {METADATA_KEY: json.dumps(fields | {"gradients": self.gradients})}

    @staticmethod
    def read(metadata: Mapping[str, str]) -> Manifest | None:
        if METADATA_KEY not in metadata:
            return None
        try:
            fields = json.loads(metadata[METADATA_KEY])
            of, cotangent = fields["of"], fields["cotangent"]
            pairs = zip(of, cotangent, strict=True) if isinstance(of, list) else [(of, cotangent)]
            return Manifest(dict(pairs), dict(fields["gradients"]))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"the metadata entry {METADATA_KEY!r} is damaged") from error
