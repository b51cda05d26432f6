"""Draw a Grad-CAM heat map: the parts of an image that speak for a classifier's answer."""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import InlinePass
from PIL import Image

import onnx_ops
from export.images import read_image
from onnx_ops import InputError, graph

Array = NDArray[Any]
Shapes = dict[str, tuple[int, ...]]

# What is subtracted from pixels of 0 to 255, and what they are then divided by.
NORMALIZATIONS: dict[str, tuple[Any, Any]] = {
    "imagenet": ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
    "unit": (0, 255),
    "symmetric": (127.5, 127.5),
    "none": (0, 1),
}
MAX_SIZE = 4096
_ACTIVATIONS = ("Softmax", "LogSoftmax", "Sigmoid")
_PASSING_ON = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Log")
_COLD_TO_HOT = [(0, 0, 140), (0, 130, 255), (60, 230, 120), (255, 220, 0), (230, 0, 0)]


@dataclass(frozen=True)
class Explanation:
    """`heat` has the feature map's size, and runs from 0 to 1."""

    heat: Array
    class_id: int
    logit: float
    layer: str


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m export.gradcam", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="the classifier's .onnx file")
    add("image", type=Path)
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="a .png or .jpg to write")
    add("--class", type=int, dest="class_id", metavar="N", help="default: the top class")
    add("--layer", metavar="TENSOR", help="default: the last convolutional feature map")
    add("--normalize", choices=NORMALIZATIONS, help="default: imagenet for colour, unit for grey")
    add("--bgr", action="store_true", help="the model takes blue, green, red")
    add("--size", type=int, default=224, help="if the model takes any (default: %(default)s)")
    add("--layout", choices=["nchw", "nhwc"], type=str.lower, help="default: from the input shape")
    add("--provider", default="cpu", metavar="cpu|cuda")
    return parser.parse_args(arguments)


def feeds_for(model: ir.Model, image: Image.Image, options: argparse.Namespace) -> dict[str, Array]:
    """The whole image, stretched to the model's size, so that the heat map covers all of it."""
    inputs = [x for x in model.graph.inputs if x.const_value is None]
    if len(inputs) != 1 or inputs[0].dtype is None or len(inputs[0].shape or ()) != 4:
        raise InputError("a classifier takes one input, a batch of images with four axes")
    batch, *sizes = (n if isinstance(n, int) and n > 0 else 0 for n in inputs[0].shape or ())
    guess = "nhwc" if sizes[2] in (1, 3) and sizes[0] not in (1, 3) else "nchw"
    channels_last = (options.layout or guess) == "nhwc"
    channels, height, width = np.roll(sizes, 1).tolist() if channels_last else sizes
    size = width or options.size, height or options.size
    if channels not in (0, 1, 3):
        raise InputError(f"the model takes {channels} channels, and an image has 1 or 3")
    if not all(0 < length <= MAX_SIZE for length in size):
        raise InputError(f"the size must be from 1 to {MAX_SIZE}, not {size[0]} x {size[1]}")

    dtype, grey = inputs[0].dtype.numpy(), channels == 1
    usual = "none" if dtype.kind != "f" else "unit" if grey else "imagenet"
    mean, deviation = NORMALIZATIONS[options.normalize or usual]
    resized = image.resize(size, Image.Resampling.BILINEAR)
    pixels = (np.asarray(resized, np.float32) - mean) / deviation
    if grey:
        pixels = pixels @ [[0.299], [0.587], [0.114]]
    pixels = pixels[..., ::-1] if options.bgr else pixels
    pixels = pixels if channels_last else pixels.transpose(2, 0, 1)
    return {str(inputs[0].name): np.stack([pixels.astype(dtype)] * (batch or 1))}


def logits_of(model: ir.Model) -> ir.Value:
    """The first float output, or what its final Softmax or Sigmoid reads."""
    scores = [y for y in model.graph.outputs if y.dtype and y.dtype.is_floating_point()]
    if not scores:
        raise InputError("the model returns no scores")
    node = scores[0].producer()
    while node is not None and node.op_type in _PASSING_ON and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return (node.inputs[0] if node and node.op_type in _ACTIVATIONS else None) or scores[0]


def shapes_behind(model: ir.Model, logits: ir.Value, feeds: dict[str, Array]) -> Shapes:
    """The shapes, in one run, of `logits` and of the tensors that lead to it, in order."""
    needed = {logits}
    for node in reversed(model.graph):
        if not needed.isdisjoint(node.outputs):
            needed.update(x for x in node.inputs if x is not None)
    probe = graph.load(model)
    names = {value.name for value in needed}
    tensors = [n for n in probe.graph if "Sequence" not in n.op_type]
    values = [y for node in tensors for y in node.outputs if y.name in names]
    probe.graph.outputs.clear()
    for value in values:
        shape = ir.val(f"{value.name}:shape", ir.DataType.INT64, [None])
        probe.graph.append(ir.node("Shape", [value], outputs=[shape]))
        probe.graph.outputs.append(shape)
    found = run(probe, feeds, "cpu")
    return {str(value.name): tuple(found[f"{value.name}:shape"].tolist()) for value in values}


def run(model: graph.ModelLike, feeds: dict[str, Array], provider: str) -> dict[str, Array]:
    session = onnx_ops.session(model, provider)
    try:
        results = session.run(None, feeds)
    except Exception as error:  # onnxruntime's errors share no base class
        cause = f"the model does not run on this image: {str(error)!r}"
        raise InputError(cause, remedy="Check --size and --layout") from error
    return {y.name: result for y, result in zip(session.get_outputs(), results, strict=True)}


def feature_map(model: ir.Model, shapes: Shapes, name: str | None) -> tuple[str, bool]:
    """The tensor to explain with, and whether its channels come last."""
    maps = {key: shape for key, shape in shapes.items() if len(shape) == 4}
    convolved = (str(node.outputs[0].name) for node in model.graph if "Conv" in node.op_type)
    # Squeeze-and-excitation blocks and some heads convolve a single pixel.
    grids = [maps[key][2:] for key in convolved if key in maps and maps[key][2:] != (1, 1)]
    if name is not None:
        if name not in maps:
            recent = ", ".join(map(repr, list(maps)[-5:]))
            cause = f"{name!r} is not a feature map that the scores depend on"
            raise InputError(cause, remedy=f"The last ones are {recent}" if maps else None)
        return name, maps[name][2:] not in grids and maps[name][1:3] in grids
    if not grids:
        raise InputError("the model has no convolution", remedy="Name a tensor with --layer")
    # After the last convolution come its normalisation, shortcut and activation.
    return [key for key, shape in maps.items() if shape[2:] == grids[-1]][-1], False


def explain(model: ir.Model, feeds: dict[str, Array], options: argparse.Namespace) -> Explanation:
    logits = logits_of(model)
    of, shapes = str(logits.name), shapes_behind(model, logits, feeds)
    layer, channels_last = feature_map(model, shapes, options.layer)
    gradient = onnx_ops.gradient(model, of, [layer])
    cotangent = np.zeros(shapes[of], np.float32 if logits.dtype is None else logits.dtype.numpy())
    scores = run(gradient, {**feeds, f"{of}_grad": cotangent}, options.provider)[of]
    scores = scores.reshape(len(next(iter(feeds.values()))), -1)[0]
    class_id = int(scores.argmax()) if options.class_id is None else options.class_id
    if not 0 <= class_id < len(scores):
        raise InputError(f"the classes are 0 to {len(scores) - 1}, not {class_id}")

    cotangent.flat[class_id] = 1
    results = run(gradient, {**feeds, f"{of}_grad": cotangent}, options.provider)
    features, slopes = (
        np.moveaxis(results[key][0], -1 if channels_last else 0, -1)
        for key in (layer, f"{layer}_grad")
    )
    heat = np.maximum(features @ slopes.mean((0, 1)), 0)
    if not np.isfinite(heat).all():
        raise InputError("the model's values are not finite", remedy="Check --normalize")
    return Explanation(heat / (heat.max() or 1), class_id, float(scores[class_id]), layer)


def overlay(image: Image.Image, heat: Array) -> Image.Image:
    smooth = Image.fromarray(heat.astype(np.float32)).resize(image.size, Image.Resampling.BICUBIC)
    levels = Image.fromarray((np.asarray(smooth).clip(0, 1) * 255).astype(np.uint8))
    stops = np.linspace(0, 255, len(_COLD_TO_HOT))
    ramps = [np.interp(range(256), stops, channel) for channel in zip(*_COLD_TO_HOT, strict=True)]
    levels.putpalette(np.stack(ramps, 1).astype(np.uint8).tobytes())
    return Image.blend(image, levels.convert("RGB"), 0.5)


def draw(options: argparse.Namespace) -> Explanation:
    output = options.output
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"{str(output)!r} must end in .png or .jpg")
    image, model = read_image(options.image), graph.load(options.model)
    if output.exists() and any(map(output.samefile, (options.model, options.image))):
        raise InputError(f"writing {str(output)!r} would overwrite an input")
    InlinePass()(model)
    found = explain(model, feeds_for(model, image, options), options)
    with graph.atomic_write(output) as scratch:
        overlay(image, found.heat).save(scratch)
    return found


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    try:
        found = draw(options)
    except onnx_ops.OnnxOpsError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    height, width = found.heat.shape
    print(f"Class {found.class_id}, logit {found.logit:.2f}")
    print(f"Feature map {found.layer!r}, {height} x {width}")
    if not found.heat.any():
        print("No part of the image speaks for this class.")
    print(f"Wrote {options.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
