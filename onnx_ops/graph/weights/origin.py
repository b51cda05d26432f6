"""What a stored tensor carries from import on, and how that is kept in the files that we write."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from onnx_ops.errors import InputError

METADATA_KEY = "onnx_ops.weight"


@dataclass(frozen=True)
class Place:
    """An initializer or Constant node of the user's file.

    Subgraphs may repeat a name, so `earlier` counts those of this name that come before it.
    """

    name: str
    earlier: int = 0


@dataclass(frozen=True)
class Origin:
    """Whether a stored tensor trains by default, the reason, and where the file holds it.

    `aliases` are its names in the framework that exported it.
    """

    trains: bool
    reason: str
    place: Place
    aliases: tuple[str, ...] = ()

    def as_metadata(self) -> dict[str, str]:
        record = {"trains": self.trains, "reason": self.reason, "aliases": self.aliases}
        return {METADATA_KEY: json.dumps(record)}

    @staticmethod
    def read(metadata: Mapping[str, str], place: Place) -> Origin | None:
        """The decision that a file of ours records for the tensor at `place`."""
        if METADATA_KEY not in metadata:
            return None
        try:
            record = json.loads(metadata[METADATA_KEY])
            aliases = tuple(map(str, record["aliases"]))
            return Origin(bool(record["trains"]), str(record["reason"]), place, aliases)
        except (ValueError, KeyError, TypeError) as error:
            cause = f"the metadata entry {METADATA_KEY!r} of {place.name!r} is damaged"
            raise InputError(cause) from error
