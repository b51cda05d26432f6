"""Fine-tune a PaddleOCR recogniser on label lists of `path<TAB>text` rows."""

import argparse
import os
import sys
import warnings
from pathlib import Path

import onnx_ir as ir
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import onnx_ops
from export.text_lines import Batcher, Line, class_ids, read_lines, read_rows
from onnx_ops import InputError, graph

CLIP_NORM = 5.0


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


def fixed_sizes(value: ir.Value) -> list[int | None]:
    return [size if isinstance(size, int) and size > 0 else None for size in value.shape or ()]


def read_data(options: argparse.Namespace) -> tuple[Batcher, list[Line], list[Line]]:
    model = graph.load(options.model)
    inputs = [x for x in model.graph.inputs if x.const_value is None]
    sizes = fixed_sizes(inputs[0]) if len(inputs) == 1 else []
    scores = fixed_sizes(model.graph.outputs[0])
    if len(sizes) != 4 or sizes[1] not in (None, 1, 3) or len(scores) not in (0, 3):
        cause = "a recogniser takes one batch of images, and returns scores for each frame"
        raise InputError(cause, node=str(options.model))
    if options.dict is not None:
        characters = read_rows(options.dict)
    elif "character" in model.metadata_props:
        characters = model.metadata_props["character"].replace("\r\n", "\n").split("\n")
    else:
        remedy = "Pass the dictionary that it was trained with, as --dict"
        raise InputError("its metadata lists no characters", node=str(options.model), remedy=remedy)
    ids = class_ids(characters, scores[-1] if scores else None)
    batch, channels, height, width = sizes
    if batch not in (None, 1):
        raise InputError(f"it takes only batches of {batch}", remedy="Export a dynamic batch axis")
    batcher = Batcher(
        str(inputs[0].name),
        channels or 3,
        height or options.height,
        width,
        batch or options.batch_size,
    )
    lists, problems = [], []
    for path in (options.train, options.test):
        try:
            lists.append(read_lines(path, ids, options.images))
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(problems))
    return batcher, lists[0], lists[1]


def check_output(options: argparse.Namespace) -> None:
    output = options.output
    sources = filter(None, [options.model, options.train, options.test, options.dict])
    if output.exists() and any(path.exists() and output.samefile(path) for path in sources):
        raise InputError(f"writing {output} would overwrite an input")
    if output.is_dir() or not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        raise InputError(f"cannot write {output}")


def fine_tune(options: argparse.Namespace) -> None:
    check_output(options)
    batcher, train, test = read_data(options)
    trainer = onnx_ops.Trainer(
        options.model,
        loss=onnx_ops.Loss("ctc", layout="batch-first"),
        lr=options.lr,
        clip_norm=CLIP_NORM,
        wrt=options.wrt,
        schedule=onnx_ops.Schedule(warmup_steps=options.steps // 20, total_steps=options.steps),
        provider=options.provider,
        threads=options.threads,
    )

    def report(when: str) -> None:
        rate = trainer.evaluate(batcher.in_order(test))["error_rate"]
        print(f"Character error rate {when}: {rate:.2%} on {len(test)} lines", flush=True)

    report("before")
    batches = batcher.shuffled(train, abs(options.seed))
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
