"""The options of losses and optimisers."""

from typing import Annotated

import typer

LossName = Annotated[
    str,
    typer.Option(
        metavar="NAME", help="ctc, cross-entropy, bce, mse, or the model's own scalar output."
    ),
]
Of = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="What the loss reads. Default: the first float output."),
]
Layout = Annotated[
    str | None,
    typer.Option(
        metavar="batch-first|time-first",
        help="ctc: the output's axes, if the graph does not show them.",
    ),
]
Blank = Annotated[int, typer.Option(help="ctc: the blank's class. -1 is the last.")]
LogitsLengths = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="ctc: the model's own tensor of frame counts."),
]
ClassAxis = Annotated[
    int | None, typer.Option(help="The output's axis of classes, if the graph does not show it.")
]
IgnoreIndex = Annotated[int, typer.Option(help="cross-entropy: the label that counts for nothing.")]
LabelSmoothing = Annotated[
    float, typer.Option(help="cross-entropy: the share of the target spread over all classes.")
]
OptimizerName = Annotated[str, typer.Option(metavar="sgd|adam|adamw", help="The optimiser.")]
Rate = Annotated[float, typer.Option(help="The learning rate.")]
WeightDecay = Annotated[float | None, typer.Option(help="Default: 0.01 for adamw, else 0.")]
Momentum = Annotated[float, typer.Option(help="sgd: the momentum.")]
ClipNorm = Annotated[
    float | None, typer.Option(help="Scale the gradients down to this global norm.")
]
Warmup = Annotated[int, typer.Option(min=0, help="Raise the learning rate over this many steps.")]
UpdateBatchNorm = Annotated[
    bool,
    typer.Option(
        "--update-batch-norm", help="Normalise by each batch, and update the file's statistics."
    ),
]


def file_option(help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="FILE", help=help)
    return option
