"""The commands `train-step` and `train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import progress
from rich.console import Console

from onnx_ops.cli.common import (
    FAILED,
    LoadOn,
    Model,
    Output,
    Plugins,
    Provider,
    Wrt,
    about,
    complain,
    load_plugins,
    say,
    write_model,
)
from onnx_ops.cli.training_options import (
    LoRAOptions,
    LossName,
    LossOptions,
    Of,
    Precision,
    Recompute,
    UpdateOptions,
    file_option,
    with_option_groups,
)
from onnx_ops.errors import InputError

if TYPE_CHECKING:
    from onnx_ops.training.loop.fitting import Run


@with_option_groups
def train_step(
    context: typer.Context,
    model: Model,
    output: Output,
    loss: LossName,
    *,
    of: Of = None,
    wrt: Wrt = None,
    loss_options: LossOptions,
    update: UpdateOptions,
    adapters: LoRAOptions,
    recompute: Recompute = False,
    total_steps: Annotated[
        int | None, typer.Option(help="Lower the learning rate along a cosine, to 0 at this step.")
    ] = None,
    update_output: Annotated[
        Path | None, file_option("Write the update here, and only the gradients to --output.")
    ] = None,
    initial_state: Annotated[
        Path | None,
        file_option(
            "Move the inputs' defaults to this safetensors file, as onnxruntime-web needs."
        ),
    ] = None,
    provider: LoadOn = None,
    plugins: Plugins = None,
) -> None:
    """Write a training step as an ONNX file: loss, gradients and the optimiser's update."""
    from onnx_ops import Schedule
    from onnx_ops.graph.reading.half import read_widened
    from onnx_ops.training.loop.checkpoints import write_arrays
    from onnx_ops.training.optim.update import UpdateConfig
    from onnx_ops.training.preparation import Preparation
    from onnx_ops.training.step import detach_defaults, step_model

    load_plugins(plugins)
    _claim_outputs(context, [output, update_output, initial_state], model)
    chosen = loss_options.loss(loss)
    schedule = Schedule(warmup_steps=update.warmup_steps, total_steps=total_steps)
    config = UpdateConfig.of(update.chosen_optimizer(), update.clip_norm, schedule)
    parts = (
        {output: None} if update_output is None else {output: "gradients", update_output: "update"}
    )
    with about(model):
        graph, _ = Preparation(
            chosen, of, wrt or None, update.update_batch_norm, adapters.chosen(), recompute
        ).apply({"": read_widened(model)})
        files = {path: step_model(graph, config, update.lr, part) for path, part in parts.items()}
    if initial_state is not None:
        defaults = {k: v for file in files.values() for k, v in detach_defaults(file).items()}
        write_arrays(initial_state, defaults)
    for path, file in files.items():
        write_model(file, path, provider)
    needed = ", ".join(str(x.name) for x in graph.forward.inputs() if x.data is None)
    say(f"Wrote {' and '.join(map(str, files))}: {len(graph.changing)} tensors change.")
    _say_what_is_read(graph.forward.objective.reading)
    say(f"A batch has the inputs {needed}.")


@with_option_groups
def train(
    context: typer.Context,
    model: Model,
    output: Output,
    data: Annotated[Path, file_option("An .npz file with an array of samples for each input.")],
    loss: LossName,
    *,
    eval_data: Annotated[
        Path | None, file_option("Held-out samples, in place of --holdout.")
    ] = None,
    holdout: Annotated[
        float, typer.Option(min=0, max=0.9, help="The share of --data to hold out.")
    ] = 0.1,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Default: the model's fixed one, else 32.")
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="Passes over the data. Default: 1.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Updates, in place of --epochs.")] = None,
    accumulate: Annotated[int, typer.Option(min=1, help="Batches in each update.")] = 1,
    seed: Annotated[int, typer.Option(min=0, help="Fixes the split and the order.")] = 0,
    of: Of = None,
    wrt: Wrt = None,
    loss_options: LossOptions,
    update: UpdateOptions,
    adapters: LoRAOptions,
    recompute: Recompute = False,
    precision: Precision = "float32",
    cosine: Annotated[
        bool, typer.Option("--cosine", help="Lower the learning rate to 0 by the last step.")
    ] = False,
    checkpoint: Annotated[
        Path | None, file_option("Default: the output's name, ending in .checkpoint.safetensors.")
    ] = None,
    checkpoint_every: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="Default: once a minute.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint.")] = False,
    plot: Annotated[Path | None, file_option("Draw the loss curve to this PNG.")] = None,
    provider: Provider = "cpu",
    threads: Annotated[int | None, typer.Option(min=1, help="Default: one for each core.")] = None,
    plugins: Plugins = None,
) -> None:
    """Fine-tune a model on .npz data, and write the same model with new weights."""
    from onnx_ops import Schedule, Trainer
    from onnx_ops.data.arrays import Dataset
    from onnx_ops.graph.files.models import naming
    from onnx_ops.training.forward_graph import ForwardGraph
    from onnx_ops.training.loop.fitting import Run, loss_plotter
    from onnx_ops.training.weights.sources import Sources

    load_plugins(plugins)
    checkpoint = checkpoint or output.parent / f"{output.stem}.checkpoint.safetensors"
    _claim_outputs(context, [output, checkpoint, plot], model, data, eval_data)
    if epochs and steps:
        raise InputError("give --epochs or --steps, not both")
    draw = loss_plotter() if plot else None
    chosen = loss_options.loss(loss)
    with about(model):
        sources = Sources(model)
        forward = ForwardGraph(sources.imported, chosen, of)
        wanted = forward.batch_format(forward.inputs())
    _say_what_is_read(forward.objective.reading)

    def read(path: Path) -> Dataset:
        dataset = Dataset.read(path, wanted, batch_size)
        if forward.objective.check is not None:  # a step would fail too, but maybe hours later
            with naming(str(path)):
                forward.objective.check(dataset.arrays)
        return dataset

    samples, held_out = read(data), None
    order = {"data": samples.digest(), "seed": seed, "batch size": samples.batch_size}
    if eval_data is not None:
        held_out = read(eval_data)
    elif holdout:
        samples, held_out = samples.split(holdout, seed)
    if not samples.batches_per_epoch:
        raise InputError("too few samples are left for one batch", node=str(data))
    steps = steps or -(-(epochs or 1) * samples.batches_per_epoch // accumulate)
    with about(model):
        trainer = Trainer(
            sources,
            loss=chosen,
            optimizer=update.chosen_optimizer(),
            lr=update.lr,
            clip_norm=update.clip_norm,
            wrt=wrt or None,
            of=of,
            schedule=Schedule(
                warmup_steps=update.warmup_steps, total_steps=steps if cosine else None
            ),
            update_batch_norm=update.update_batch_norm,
            accumulate=accumulate,
            provider=provider,
            threads=threads,
            lora=adapters.chosen(seed),
            recompute=recompute,
            precision=precision,
        )
    order["number of training samples"] = len(samples.rows)
    run = Run(trainer, samples, seed, steps * accumulate, checkpoint, order)
    if resume and checkpoint.exists():
        run.resume()
        say(f"Resuming after batch {trainer.batches}.")
    elif resume:
        say(f"There is no {checkpoint}, so training starts from the beginning.")
    else:
        run.protect_checkpoint()

    def evaluate(when: str) -> None:
        if held_out is not None:
            with about(eval_data or data):
                scores = trainer.evaluate(held_out.in_order())
            listed = ", ".join(f"{k.replace('_', ' ')} {v:.4g}" for k, v in scores.items())
            say(f"Held out ({len(held_out.rows)} samples), {when}: {listed}")

    evaluate("before")
    with about(data):
        _train_with_progress(run, checkpoint_every and checkpoint_every * accumulate)
    run.finish(output if trainer.steps else None)
    if not trainer.steps:
        complain("No step had a finite gradient, so nothing was learnt. Look for NaN in the data.")
        raise typer.Exit(FAILED)
    evaluate("after")
    if trainer.skipped_steps:
        say(f"Steps skipped for a gradient that was not finite: {trainer.skipped_steps}")
    if trainer.too_short:
        say(f"Samples seen that had too few frames for their labels: {trainer.too_short}")
    if draw is not None and plot is not None:
        draw(run.losses, plot)
    say(f"Wrote {output} after {trainer.steps} steps.")


def _claim_outputs(
    context: typer.Context, outputs: list[Path | None], model: Path, *others: Path | None
) -> None:
    """Check the files to write, and keep other runs from them until the command ends."""
    from onnx_ops.graph.files.atomic import reserved
    from onnx_ops.graph.files.models import refuse_overwrite

    paths = [path.resolve() for path in outputs if path is not None]
    for path in filter(None, outputs):
        refuse_overwrite(path, model, *others)
        if paths.count(path.resolve()) > 1:
            raise InputError(f"two of the files to write are both {path}")
    context.with_resource(reserved(*filter(None, outputs)))


def _say_what_is_read(reading: str | None) -> None:
    if reading is not None:
        say(f"The loss reads {reading}.")


def _train_with_progress(run: "Run", checkpoint_every: int | None) -> None:
    columns = [
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    ]
    try:
        with progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
            task = bar.add_task("", total=run.batches, completed=run.trainer.batches)
            run.train(
                checkpoint_every,
                lambda loss: bar.update(task, advance=1, description=f"loss {loss:.4g}"),
            )
    except KeyboardInterrupt:
        done, saved = run.trainer.batches, run.saved_batches
        rest = "" if saved == done else f" from batch {saved}"
        complain(f"Stopped after batch {done}. Add --resume to go on{rest}.")
        raise
