"""Read an image file as a viewer shows it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from onnx_ops import InputError


def read_image(path: Path) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, huge or not an image"
        raise InputError(f"cannot read the image {str(path)!r}: {reason}") from error
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    paper = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")
