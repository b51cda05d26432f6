"""The record, in a gradient file's metadata, of which output is the gradient of what."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from onnx_ops.errors import InputError

METADATA_KEY = "onnx_ops.gradient"


@dataclass(frozen=True)
class Manifest:
    """`gradients` maps a tensor's name to the output with d sum(`of` * `cotangent`) / d tensor.

    `of` names an output. `cotangent` names an input, or is `None` for a scalar loss.
    """

    of: str
    cotangent: str | None
    gradients: dict[str, str]

    def as_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps(asdict(self))}

    @staticmethod
    def read(metadata: Mapping[str, str]) -> Manifest | None:
        if METADATA_KEY not in metadata:
            return None
        try:
            fields = json.loads(metadata[METADATA_KEY])
            return Manifest(fields["of"], fields["cotangent"], dict(fields["gradients"]))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"the metadata entry {METADATA_KEY!r} is damaged") from error
