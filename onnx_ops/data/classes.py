"""The labels of a data set, and the classes that they stand for."""

import re
import unicodedata
import warnings
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from onnx_ops.errors import InputError, suggest
from onnx_ops.graph.shapes.tensor_info import Array

_WHOLE_NUMBER = re.compile(r"(-?\d{1,9})[.,]0+")
# What pandas and spreadsheets write where a value is missing.
_NO_VALUE = re.compile(r"nan|NaN|<NA>|#N/A|#[A-Z/0]+[!?]")
_FRACTION = re.compile(r"-?\d*[.,]\d+")


def class_name(text: str) -> str:
    """A label without what cannot be seen: spare spaces, or accents that are stored apart."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())


def _loosely(name: str) -> str:
    """A label without its case, its width or a final full stop."""
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


class Labels:
    """Each sample's label, in the order of reading. `places` has where each was first met.

    If they were `typed`, one that differs from another only as `_loosely` says is that one.
    """

    def __init__(self, *, typed: bool) -> None:
        self._typed = typed
        self.places: dict[str, str] = {}
        self._numbers: dict[str, int] = {}
        self._each = array("q")

    def add(self, text: str, place: str) -> str:
        """Note the next sample's label, and return it as `places` spells it."""
        name = class_name(text)
        if self._typed and (whole := _WHOLE_NUMBER.fullmatch(name)):
            name = whole[1]
        if self._typed and _NO_VALUE.fullmatch(name):
            raise InputError(f"its label is {name}, which stands for a missing value")
        if self._typed and _FRACTION.fullmatch(name):
            raise InputError(f"its label {name} is a fraction, and not the name of a class")
        self.places.setdefault(name, place)
        self._each.append(self._numbers.setdefault(name, len(self._numbers)))
        return name

    def _key(self, name: str) -> str:
        return _loosely(name) if self._typed else name

    def names(self) -> list[str]:
        """The classes, sorted: as numbers if they all are."""
        counts, spellings = Counter(self._each), defaultdict(list)
        for name in sorted(self.places, key=lambda name: -counts[self._numbers[name]]):
            spellings[self._key(name)].append(name)
        for usual, *others in spellings.values():
            for other in others:
                warnings.warn(f"{self.places[other]}: {other!r} is read as {usual!r}", stacklevel=2)
        alone = [x[0] for x in spellings.values() if sum(counts[self._numbers[n]] for n in x) == 1]
        if alone:
            more = f", as have {len(alone) - 1} more" if len(alone) > 1 else ""
            cause = f"{self.places[alone[0]]}: the class {alone[0]!r} has only one sample{more}"
            warnings.warn(cause, stacklevel=2)
        names = sorted(usual for usual, *_ in spellings.values())
        return sorted(names, key=int) if all(map(is_index, names)) else names

    def indices(self, classes: Sequence[str], remedy: str) -> dict[str, int]:
        """Each label's index in `classes`. If no label is a name of theirs, numbers are indices."""
        exact = {class_name(name): index for index, name in enumerate(classes)}
        folded = {_loosely(name): index for name, index in exact.items()}
        if all(is_index(x) and x not in exact for x in self.places) and not all(
            map(is_index, exact)
        ):
            exact = {str(index): index for index in range(len(classes))}
        found = {name: exact.get(name, folded.get(_loosely(name), -1)) for name in self.places}
        if unknown := [name for name, index in found.items() if index < 0]:
            listed = ", ".join(map(repr, classes[:8])) + ", ..." * (len(classes) > 8)
            cause = f"{unknown[0]!r} is none of the {len(classes)} classes ({listed})"
            remedy = " ".join(filter(None, [suggest(unknown[0], classes), remedy]))
            raise InputError(cause, node=self.places[unknown[0]], remedy=remedy)
        return found

    def of_each_sample(self, indices: Mapping[str, int]) -> Array:
        return np.array([indices[name] for name in self._numbers], np.int64).take(self._each)


def is_index(name: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,9}", name))
