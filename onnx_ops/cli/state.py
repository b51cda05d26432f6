"""`apply-state`."""

from pathlib import Path
from typing import Annotated

import typer

from onnx_ops.cli.common import Model, Output, say


def apply_state(
    model: Model,
    state: Annotated[
        Path,
        typer.Argument(
            metavar="STATE", help="A safetensors or .npz file with the arrays state/weight/<name>."
        ),
    ],
    output: Output,
    lora_alpha: Annotated[
        float | None, typer.Option(help="That of the step, if it trained adapters.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Weights to leave out, such as a loss's own. May be repeated."
        ),
    ] = None,
) -> None:
    """Write the weights that a step file has reached into the model that it was made from."""
    from onnx_ops.graph.files.models import refuse_overwrite
    from onnx_ops.training import step_state

    refuse_overwrite(output, model, state)
    count = step_state.apply_state(model, state, output, lora_alpha, ignore or ())
    say(f"Wrote {output}, with {count} tensors of {state}")
