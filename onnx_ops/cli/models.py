"""`params`, `grad` and `to-float32`."""

import math
from typing import Annotated, Any

import typer

from onnx_ops.cli.common import (
    LoadOn,
    Model,
    Output,
    Plugins,
    Wrt,
    about,
    load_plugins,
    print_table,
    say,
    write_model,
)
from onnx_ops.cli.training_options import (
    Blank,
    ClassAxis,
    IgnoreIndex,
    LabelSmoothing,
    Layout,
    LogitsLengths,
    Of,
)
from onnx_ops.errors import InputError


def params(model: Model, plugins: Plugins = None) -> None:
    """List the trainable weights."""
    from onnx_ops.training.weights.parameters import parameters

    load_plugins(plugins)
    with about(model):
        shapes = parameters(model)
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    rows = [(name, list(shape), f"{sizes[name]:,}") for name, shape in shapes.items()]
    print_table(["Weight", "Shape", "Elements"], rows)
    say(f"{len(shapes)} weights, {sum(sizes.values()):,} elements")


def grad(
    model: Model,
    output: Output,
    of: Of = None,
    wrt: Wrt = None,
    loss: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="ctc, cross-entropy, bce, mse or a scalar output. Default: take a cotangent.",
        ),
    ] = None,
    layout: Layout = None,
    blank: Blank = 0,
    logits_lengths: LogitsLengths = None,
    class_axis: ClassAxis = None,
    ignore_index: IgnoreIndex = -100,
    label_smoothing: LabelSmoothing = 0.0,
    provider: LoadOn = None,
    plugins: Plugins = None,
) -> None:
    """Write the model with an output <name>_grad for each weight."""
    from onnx_ops.autodiff.manifest import Manifest
    from onnx_ops.graph.files.models import refuse_overwrite
    from onnx_ops.training.gradient import gradient_ir
    from onnx_ops.training.losses.named import Loss

    load_plugins(plugins)
    refuse_overwrite(output, model, *plugins or ())
    options: dict[str, Any] = {
        "layout": layout,
        "blank": blank,
        "logits_lengths": logits_lengths,
        "class_axis": class_axis,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
    }
    if loss is None and (given := [k for k in options if options[k] != getattr(Loss, k)]):
        raise InputError(f"--{given[0].replace('_', '-')} has no use without --loss")
    with about(model):
        chosen = None if loss is None else Loss(loss, **options)
        result = gradient_ir(model, of, wrt or None, loss=chosen)
    write_model(result, output, provider)
    manifest = Manifest.read(result.metadata_props)
    assert manifest is not None
    inputs = ", ".join(str(x.name) for x in result.graph.inputs if x.const_value is None)
    say(f"Wrote {output}: {len(manifest.gradients)} gradients of {manifest.of}. Inputs: {inputs}")


def to_float32(model: Model, output: Output, provider: LoadOn = None) -> None:
    """Convert a float16 or bfloat16 model to float32, so that it can be differentiated."""
    from onnx_ops.graph.files.models import refuse_overwrite
    from onnx_ops.graph.files.precision import to_float32_ir

    refuse_overwrite(output, model)
    with about(model):
        result = to_float32_ir(model)
    write_model(result, output, provider)
    say(f"Wrote {output}")
