"""The training runs whose checkpoints and step files a released onnx_ops wrote into `files/`."""

from pathlib import Path

import numpy as np

import onnx_ops

FILES = Path(__file__).with_name("files")
# Each checkpoint is written after `STOP` batches, and its run ends after `END`.
STOP, END = 4, 9


def settings(run):
    """The model's file, and the arguments of its `Trainer`."""
    schedule = onnx_ops.Schedule(warmup_steps=2, total_steps=12)
    model, own = {
        "adamw": ("dense", {"clip_norm": 0.5, "schedule": schedule}),
        "sgd": ("dense", {"optimizer": onnx_ops.Optimizer("sgd", weight_decay=0.01)}),
        "adam": ("dense", {"optimizer": onnx_ops.Optimizer("adam", betas=(0.8, 0.9)), "wrt": "w*"}),
        "accumulating": ("normalised", {"accumulate": 3, "update_batch_norm": True}),
        "statistics": ("normalised", {"update_batch_norm": True}),
        "attributes": ("attributes", {"wrt": ["w1", "w2", "inner", "shift"]}),
    }[run]
    return FILES / f"{model}.onnx", {"loss": "cross-entropy", "lr": 0.05, **own}


RUNS = ["adamw", "sgd", "adam", "accumulating", "statistics", "attributes"]
STEP_FILES = ["adamw", "sgd", "statistics"]


def batch(index):
    x = np.sin(np.arange(32, dtype=np.float32) ** 2 + index).reshape(8, 4)
    return {"x": x, "labels": x[:, :3].argmax(1)}


def state_after(step, indices, state=()):
    """The inputs `state/<key>` after the session `step` has taken the batches of `indices`."""
    names = [output.name for output in step.get_outputs() if output.name.startswith("next/")]
    for index in indices:
        values = step.run(names, batch(index) | dict(state))
        state = {f"state/{name[5:]}": x for name, x in zip(names, values, strict=True)}
    return state
