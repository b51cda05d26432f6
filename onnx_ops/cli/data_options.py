"""The options that say how data is read, for `train` and `eval`."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from onnx_ops.cli.training_options import file_option
from onnx_ops.errors import InputError

ModelOrFolder = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help="An .onnx file, or a model's folder. It is not changed."),
]
Data = Annotated[
    Path,
    typer.Option(
        metavar="PATH",
        help="A folder of images for each class; texts or sound files in CSV, TSV, JSON Lines or "
        "Parquet; a PaddleOCR label list; or an .npz file with an array for each input.",
    ),
]
DataLoss = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="For .npz data ctc, cross-entropy, causal-lm, bce, dice, mse, l1, huber or a scalar "
        "output. Or a --plugin's function. Default: it follows from the data.",
    ),
]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: one for each core.")]


@dataclass(frozen=True)
class DataOptions:
    """A group for `with_option_groups`."""

    batch_size: Annotated[int | None, typer.Option(min=1, help="Default: what suits the data.")] = (
        None
    )
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out samples that cannot be used, and warn.")
    ] = False
    tokenizer: Annotated[
        Path | None,
        file_option("A tokenizer.json, or for speech a vocab.json. Default: the model's own."),
    ] = None
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROLE=NAME",
            help="Tables: the column of the text, label, second, negative, prompt, completion, "
            "messages or audio. May be repeated. Default: what its name or content shows.",
        ),
    ] = None
    max_length: Annotated[
        int | None,
        typer.Option(
            min=2,
            metavar="TOKENS",
            help="Default: the tokenizer's, but at most 512, or 1024 for a language model.",
        ),
    ] = None
    as_chat: Annotated[
        bool, typer.Option("--as-chat", help="Put each prompt and completion in the chat template.")
    ] = False
    root: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where a list's paths start. Default: at the list."),
    ] = None
    dictionary: Annotated[
        Path | None,
        typer.Option(
            "--dict", metavar="FILE", help="OCR: one character a row. Default: the model's own."
        ),
    ] = None
    height: Annotated[
        int | None, typer.Option(min=1, help="OCR: a line's height, if the model takes any: 48.")
    ] = None

    def arguments(self) -> dict[str, Any]:
        """For `read_job`."""
        columns = defaultdict(list)
        for text in self.column or ():
            role, _, name = text.partition("=")
            if not name.strip():
                raise InputError(f"--column takes ROLE=NAME, not {text!r}")
            columns[role.strip().lower()].append(name)
        return {k: x for k, x in vars(self).items() if k != "column"} | {"columns": dict(columns)}
