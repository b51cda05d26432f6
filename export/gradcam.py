"""Draw a Grad-CAM heat map: the parts of an image that speak for a classifier's answer."""

import argparse
import sys
from pathlib import Path

import onnx_ops


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m export.gradcam", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="the classifier's .onnx file")
    add("image", type=Path)
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="a .png or .jpg to write")
    add("--class", type=int, dest="target", metavar="N", help="default: the top class")
    add("--layer", metavar="TENSOR", help="default: the last convolutional feature map")
    add(
        "--normalize",
        choices=["imagenet", "unit", "symmetric", "none"],
        help="default: imagenet for colour, unit for grey",
    )
    add("--bgr", action="store_true", help="the model takes blue, green, red")
    add("--size", type=int, help="if the model takes any (default: 224)")
    add("--layout", choices=["nchw", "nhwc"], type=str.lower, help="default: from the input shape")
    add("--provider", default="cpu", metavar="cpu|cuda")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    try:
        found = onnx_ops.explain(**vars(options), preprocessor=False)
    except onnx_ops.OnnxOpsError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"{found}\nWrote {options.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
