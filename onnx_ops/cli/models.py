"""`grad`."""

from typing import Annotated

import typer

from onnx_ops.cli.common import (
    LoadOn,
    Model,
    Output,
    Plugins,
    Wrt,
    about,
    load_plugins,
    say,
    write_model,
)
from onnx_ops.cli.training_options import LossOptions, OptionalLossName, with_option_groups


@with_option_groups
def grad(
    model: Model,
    output: Output,
    *,
    of: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="What to differentiate. May be repeated. Default: the first float output.",
        ),
    ] = None,
    wrt: Wrt = None,
    loss: OptionalLossName = None,
    loss_options: LossOptions,
    provider: LoadOn = None,
    plugins: Plugins = None,
) -> None:
    """Write the model with an output <name>_grad for each weight."""
    from onnx_ops.autodiff.manifest import Manifest
    from onnx_ops.graph.files.models import refuse_overwrite
    from onnx_ops.training.gradient import gradient_ir

    load_plugins(plugins)
    refuse_overwrite(output, model, *plugins or ())
    if loss is None:
        loss_options.refuse("without --loss")
    with about(model):
        chosen = None if loss is None else loss_options.loss(loss)
        result = gradient_ir(model, of or None, wrt or None, loss=chosen)
    write_model(result, output, provider)
    manifest = Manifest.read(result.metadata_props)
    assert manifest is not None
    inputs = ", ".join(str(x.name) for x in result.graph.inputs if x.const_value is None)
    names = ", ".join(manifest.cotangents)
    say(f"Wrote {output}: {len(manifest.gradients)} gradients of {names}. Inputs: {inputs}")
