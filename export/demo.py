"""Export the GRU-CTC recogniser, make and validate its gradient file, then train it."""

import argparse
import sys
from pathlib import Path

import numpy as np

import onnx_ops
from graphs import recogniser, toy_data

BATCH_SIZE, HELD_OUT, REPORTS = 16, 200, 8


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m export.demo", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/demo"))
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    model, gradient, tuned = (
        options.folder / f"recogniser{suffix}.onnx" for suffix in ("", "_grad", "_tuned")
    )
    rng = np.random.default_rng(0)

    onnx_ops.save(recogniser.padded_model(), model)
    print(f"1. Exported {model}, with {len(onnx_ops.parameters(model))} weights.")

    onnx_ops.save(onnx_ops.gradient(model, loss=recogniser.LOSS), gradient)
    print(f"2. Wrote {gradient}: the CTC loss and its gradients, in standard operators.")

    report = onnx_ops.validate(gradient, toy_data.utterances(rng, 2, padded=True))
    print(f"3. Validated it against NumPy and finite differences.\n{report}")
    if not report.ok:
        return 1

    print(f"4. Training on synthetic utterances.\n{'step':>8}{'loss':>10}{'error rate':>14}")
    held_out = toy_data.utterances(rng, HELD_OUT, padded=True)
    trainer = onnx_ops.Trainer(model, loss=recogniser.LOSS, lr=3e-3, clip_norm=5.0)
    for step in range(options.steps + 1):
        if step:
            trainer.step(toy_data.utterances(rng, BATCH_SIZE, padded=True))
        if step % max(1, options.steps // REPORTS) == 0 or step == options.steps:
            scores = trainer.evaluate(held_out)
            print(f"{step:8}{scores['loss']:10.3f}{scores['error_rate']:14.1%}", flush=True)
    trainer.save(tuned)
    print(f"5. Wrote {tuned}: the same model, with trained weights.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
