"""The options that say how an image becomes a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    import onnx_ir as ir

    from onnx_ops.data.images import ImageFormat


@dataclass(frozen=True)
class ImageOptions:
    """A group for `with_option_groups`."""

    normalize: Annotated[
        str | None,
        typer.Option(
            metavar="imagenet|unit|symmetric|none",
            help="Images: unit is 0 to 1, symmetric -1 to 1, none 0 to 255. "
            "Default: the --preprocessor's, else imagenet for colour and unit for grey.",
        ),
    ] = None
    bgr: Annotated[
        bool, typer.Option("--bgr", help="Images: the model takes blue, green, red.")
    ] = False
    size: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Images: width and height, if the model takes any. "
            "Default: the --preprocessor's, else 224.",
        ),
    ] = None
    image_layout: Annotated[
        str | None,
        typer.Option(
            metavar="nchw|nhwc", help="Images: the axes. Default: from the input's shape."
        ),
    ] = None
    preprocessor: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Images: a preprocessor_config.json. Default: the one beside the model, if any.",
        ),
    ] = None

    def format_for(self, inputs: "Sequence[ir.Value]", model: Path) -> "ImageFormat":
        """The format for the graph's `inputs`. `model` is its file or folder."""
        from onnx_ops.data.images import ImageFormat, find_config, image_input

        return ImageFormat.of(
            image_input(inputs),
            normalize=self.normalize,
            bgr=self.bgr,
            size=self.size,
            layout=self.image_layout,
            config=self.preprocessor or find_config(model),
        )
