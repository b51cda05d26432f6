"""Fine-tune a PaddleOCR recogniser on label lists of `path<TAB>text` rows.

`onnx-ops train` does the same, with checkpoints. This program shows the loop behind it.
"""

import argparse
import os
import sys
import warnings
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import onnx_ops
from onnx_ops import InputError


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m export.ppocr", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="the recogniser's .onnx file; it is not changed")
    add("--train", type=Path, required=True, metavar="FILE", help="the label list to learn from")
    add("--test", type=Path, required=True, metavar="FILE", help="the held-out label list")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the model to write")
    add("--dict", type=Path, metavar="FILE", help="one character a row (default: the model's own)")
    add("--images", type=Path, metavar="DIR", help="where paths start (default: the list's folder)")
    add("--steps", type=positive, default=200, help="default: %(default)s")
    add("--batch-size", type=positive, default=8, help="default: %(default)s")
    add("--lr", type=float, default=2e-4, help="the highest learning rate (default: %(default)s)")
    add("--wrt", action="append", metavar="PATTERN", help="the weights to train (default: all)")
    add("--height", type=positive, default=48, help="if the model takes any (default: %(default)s)")
    add("--seed", type=int, default=0, help="fixes the order of the lines")
    add("--provider", default="cpu", metavar="cpu|cuda")
    add("--threads", type=positive, help="default: one for each core")
    return parser.parse_args(arguments)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return number


def check_output(options: argparse.Namespace) -> None:
    output = options.output
    sources = filter(None, [options.model, options.train, options.test, options.dict])
    if output.exists() and any(path.exists() and output.samefile(path) for path in sources):
        raise InputError(f"writing {output} would overwrite an input")
    if output.is_dir() or not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        raise InputError(f"cannot write {output}")


def fine_tune(options: argparse.Namespace) -> None:
    check_output(options)
    job = onnx_ops.read_job(
        options.model,
        options.train,
        eval_data=options.test,
        batch_size=options.batch_size,
        root=options.images,
        dictionary=options.dict,
        height=options.height,
    )
    print("\n".join(job.notes))
    test = job.held_out
    assert test is not None
    recipe = job.recipe(options.wrt, lr=options.lr)
    trainer = onnx_ops.Trainer(
        job.model,
        loss=job.loss,
        optimizer=onnx_ops.Optimizer("adamw", groups=recipe.groups),
        lr=options.lr,
        clip_norm=job.defaults.clip_norm,
        wrt=recipe.wrt,
        schedule=onnx_ops.Schedule(warmup_steps=options.steps // 20, total_steps=options.steps),
        provider=options.provider,
        threads=options.threads,
    )

    def report(when: str) -> None:
        rate = trainer.evaluate(test.in_order())["error_rate"]
        print(f"Character error rate {when}: {rate:.2%} on {len(test)} lines", flush=True)

    report("before")
    batches = job.training.shuffled(abs(options.seed))
    columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
        task = progress.add_task("", total=options.steps)
        for _ in range(options.steps):
            progress.update(task, advance=1, description=f"loss {trainer.step(next(batches)):.3f}")
    trainer.save(options.output)
    report("after")
    if trainer.too_short:
        print(f"Lines seen that were too narrow for their text: {trainer.too_short}")
    if trainer.skipped_steps:
        print(f"Steps skipped for a gradient that was not finite: {trainer.skipped_steps}")
    print(f"Wrote {options.output}")


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
            fine_tune(options)
    except (onnx_ops.OnnxOpsError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
