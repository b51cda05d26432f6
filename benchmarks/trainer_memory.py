"""Print the peak resident memory as a Trainer takes 2,000 steps on batches of changing shape."""

import resource
import sys

import numpy as np

import onnx_ops
from graphs import recogniser, toy_data

STEPS, REPORT_EVERY = 2000, 250
_UNITS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10


def main() -> None:
    trainer = onnx_ops.Trainer(recogniser.model(), loss=recogniser.LOSS, clip_norm=5, threads=2)
    rng = np.random.default_rng(0)
    for step in range(1, STEPS + 1):
        trainer.step(toy_data.utterances(rng, int(rng.integers(2, 9))))
        if step % REPORT_EVERY == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _UNITS_PER_MIB
            print(f"step {step:5}: {peak:.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
