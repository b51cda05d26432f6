"""PaddleOCR's label lists and dictionaries, and batches of the lines that they describe."""

import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from export.images import read_image
from onnx_ops import InputError

Batch = dict[str, NDArray[Any]]

MAX_ASPECT_RATIO = 200
_PROBLEMS_SHOWN = 20
# Lines are sorted by width within pools of this many batches, which leaves the order random.
_POOL_BATCHES = 32
_WIDTH_STEP = 8


@dataclass(frozen=True)
class Line:
    """`place` is where its label list has it."""

    place: str
    image: Path
    label: list[int]
    aspect_ratio: float


def read_rows(path: Path) -> list[str]:
    """Only line feeds and carriage returns end a row: any other character may be a label."""
    try:
        return path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise InputError(
            "it is not UTF-8 text", node=str(path), remedy="Save it as UTF-8"
        ) from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def class_ids(rows: Sequence[str], classes: int | None) -> dict[str, int]:
    """Class 0 is the blank, the dictionary's rows follow, and a space may come last."""
    characters = list(rows)
    while characters and not characters[-1]:
        characters.pop()
    if classes != len(characters) + 1:
        characters.append(" ")
    if classes not in (None, len(characters) + 1):
        raise InputError(
            f"the dictionary has {len(characters) - 1} characters, but the model {classes} classes",
            remedy="Pass the dictionary that the model was trained with, as --dict",
        )
    # Of a character that is listed twice, PaddleOCR trains the last class.
    return {character: index for index, character in enumerate(characters, 1)}


def read_lines(path: Path, ids: Mapping[str, int], images: Path | None = None) -> list[Line]:
    """The rows `path<TAB>text`. One error lists the rows that cannot be used."""
    lines, problems = [], []
    for number, row in enumerate(read_rows(path), 1):
        if row.strip():
            try:
                lines.append(_line(f"{path}, line {number}", row, ids, images or path.parent))
            except InputError as error:
                problems.append(str(error))
    if len(problems) > _PROBLEMS_SHOWN:
        problems[_PROBLEMS_SHOWN:] = [f"... and {len(problems) - _PROBLEMS_SHOWN} more"]
    if problems or not lines:
        raise InputError("\n".join(problems) or f"{path}: it has no lines")
    return lines


def _line(place: str, row: str, ids: Mapping[str, int], folder: Path) -> Line:
    if "\t" not in row:
        raise InputError("there is no tab between the image's path and its text", node=place)
    name, _, text = row.rstrip("\t").partition("\t")
    if not set(text) <= ids.keys():
        text = unicodedata.normalize("NFC", text)  # macOS writes a letter and its accent apart
    if unknown := [character for character in dict.fromkeys(text) if character not in ids]:
        listed = ", ".join(f"{character!r} (U+{ord(character):04X})" for character in unknown)
        raise InputError(f"the dictionary has no {listed}", node=place)
    path = folder / name.strip().replace("\\", "/")
    try:
        width, height = read_image(path).size  # all of it: a cut-off file must not stop training
    except InputError as error:
        raise InputError(error.cause, node=place) from error
    if width > MAX_ASPECT_RATIO * height:
        raise InputError(f"the image is over {MAX_ASPECT_RATIO} times as wide as high", node=place)
    return Line(place, path, [ids[character] for character in text], width / height)


@dataclass(frozen=True)
class Batcher:
    """Makes batches for the model's input `name`. `width` is `None` if the model takes any."""

    name: str
    channels: int
    height: int
    width: int | None
    size: int

    def in_order(self, lines: Sequence[Line]) -> Iterator[Batch]:
        return map(self._batch, self._by_width(lines))

    def shuffled(self, lines: Sequence[Line], seed: int) -> Iterator[Batch]:
        """Batches without end. Images are read as they are needed."""
        rng, pool = np.random.default_rng(seed), _POOL_BATCHES * self.size
        while True:
            mixed = [lines[index] for index in rng.permutation(len(lines))]
            pools = (mixed[start : start + pool] for start in range(0, len(mixed), pool))
            groups = [group for part in pools for group in self._by_width(part)]
            yield from (self._batch(groups[index]) for index in rng.permutation(len(groups)))

    def _by_width(self, lines: Sequence[Line]) -> list[list[Line]]:
        ordered = sorted(lines, key=lambda line: line.aspect_ratio)
        return [ordered[start : start + self.size] for start in range(0, len(lines), self.size)]

    def _batch(self, lines: Sequence[Line]) -> Batch:
        widths = [math.ceil(self.height * line.aspect_ratio) for line in lines]
        width = self.width or _WIDTH_STEP * math.ceil(max(self.height, *widths) / _WIDTH_STEP)
        images = np.zeros((len(lines), self.channels, self.height, width), np.float32)
        lengths = np.array([len(line.label) for line in lines], np.int64)
        labels = np.zeros((len(lines), lengths.max()), np.int64)
        for index, (line, own) in enumerate(zip(lines, widths, strict=True)):
            images[index, :, :, :own] = self._pixels(line, min(own, width))
            labels[index, : len(line.label)] = line.label
        return {self.name: images, "labels": labels, "label_lengths": lengths}

    def _pixels(self, line: Line, width: int) -> NDArray[np.float32]:
        """As PaddleOCR feeds them: blue, green and red, from -1 to 1."""
        image = read_image(line.image).convert("RGB" if self.channels == 3 else "L")
        scaled = np.asarray(image.resize((width, self.height), Image.Resampling.BILINEAR))
        return np.asarray(np.atleast_3d(scaled).transpose(2, 0, 1)[::-1] / 127.5 - 1, np.float32)
