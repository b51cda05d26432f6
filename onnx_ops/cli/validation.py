"""`validate`."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnx_ops.cli.common import (
    FAILED,
    UNUSABLE,
    AsJson,
    Dims,
    Plugins,
    Provider,
    about,
    chosen_sizes,
    complain,
    load_plugins,
    print_table,
    say,
    showing_progress,
)
from onnx_ops.errors import OnnxOpsError

if TYPE_CHECKING:
    from onnx_ops.validation.report import Report

JSON_FORMAT = 1


def validate(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="The .onnx files.")],
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="An .npz file or a test_data_set_N folder. May be repeated. Default: generated.",
        ),
    ] = None,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Also differentiate the model, and check that.")
    ] = False,
    provider: Provider = "cpu",
    dim: Dims = None,
    cuda_kernels: Annotated[
        bool, typer.Option("--cuda-kernels", help="List the nodes that CUDA lacks. Needs no GPU.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="The limit for one pass over a model.")
    ] = 60,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 on warnings and skipped checks too.")
    ] = False,
    as_json: AsJson = False,
    plugins: Plugins = None,
) -> None:
    """Check structure, outputs and gradients, and say where they go wrong."""
    from onnx_ops.validation.report import Check, Report
    from onnx_ops.validation.validate import validate as check

    load_plugins(plugins)
    dims, reports, status = chosen_sizes(dim), [], 0
    for model in models:
        try:
            with about(model), showing_progress() as show:
                report = check(
                    model,
                    inputs,
                    gradients=gradients,
                    provider=provider,
                    dims=dims,
                    cuda_kernels=cuda_kernels,
                    timeout=timeout,
                    progress=partial(_announce, show, model),
                )
        except OnnxOpsError as error:
            complain(f"error: {error}")
            report, status = Report(str(model), [Check("input", "failed", str(error))]), UNUSABLE
        else:
            if not as_json:
                _print(report)
        doubtful = strict and any(found.status != "passed" for found in report.checks)
        status = max(status, FAILED if doubtful or not report.ok else 0)
        reports.append(report.as_dict())
    if as_json:
        say(json.dumps({"format": JSON_FORMAT, "ok": not status, "reports": reports}, indent=2))
    raise typer.Exit(status)


def _announce(show: Callable[[str], None], model: Path, stage: str) -> None:
    show(f"{model}: {stage}")


def _print(report: Report) -> None:
    rows, case = [], None
    for check in report.checks:
        if check.case not in (None, case):
            rows.append(("", "inputs", str(case := check.case)))
        status = "FAILED" if check.status == "failed" else check.status
        rows.append((status, check.name, check.message))
    print_table(["Status", "Check", "Finding"], rows)
    say(report.summary)
