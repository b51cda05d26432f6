"""Images in a folder for each class."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from onnx_ops.data.classes import Labels
from onnx_ops.data.dataset import Arrays
from onnx_ops.data.images import ImageFormat, read_image
from onnx_ops.data.records import Record, Records
from onnx_ops.errors import InputError

# Those that Pillow cannot read are here too, so that they are reported and not passed over.
_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .bmp .gif .webp .tif .tiff .ppm .pgm .pbm .avif .heic .heif"
_SYSTEM_FILES = ("thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


def read_folders(records: Records, labels: Labels) -> None:
    """Each image is decoded once now, so that a cut-off file cannot stop training later."""
    root = records.source
    entries = _visible(root)
    folders = [x for x in entries if x.is_dir()]
    if splits := [
        x for x in folders if x.name.lower() in _SPLITS and any(map(Path.is_dir, _visible(x)))
    ]:
        remedy = f"Name one part, such as {splits[0]}, and give another as --eval-data"
        raise InputError(
            "its folders are parts of a data set, not classes", node=str(root), remedy=remedy
        )
    if not folders:
        raise InputError("it needs a folder of images for each class", node=str(root))
    for file in filter(_is_image, entries):
        records.refuse(str(file), "it lies in no class's folder")
    others = []
    for folder in folders:
        before = len(records)
        for file in _files(folder, {root.resolve()}):
            if not _is_image(file):
                others.append(file)
                continue
            with records.entry(str(file)):
                read_image(file)
                records.add({"label": labels.add(folder.name, str(folder))}, file=file)
        if len(records) == before:
            warnings.warn(f"{folder} has no images, so it is no class", stacklevel=2)
    if others:
        more = f", nor are {len(others) - 1} more" if len(others) > 1 else ""
        warnings.warn(f"{others[0]} is not read, as its name is no image's{more}", stacklevel=2)
    records.check()


def _visible(folder: Path) -> list[Path]:
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error
    return [folder / x for x in names if x[0] != "." and x.lower() not in _SYSTEM_FILES]


def _files(folder: Path, above: set[Path]) -> Iterator[Path]:
    """A link that leads back to a folder `above` is not followed."""
    if folder.resolve() not in above:
        for entry in _visible(folder):
            yield from _files(entry, above | {folder.resolve()}) if entry.is_dir() else [entry]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES.split() and not path.is_dir()


def images_batch(image_format: ImageFormat, images: Sequence[Record], _: int) -> Arrays:
    pixels = [image_format.pixels(read_image(image["path"])) for image in images]
    return {image_format.name: np.stack(pixels)}
