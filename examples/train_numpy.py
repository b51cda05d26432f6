"""python train_numpy.py step.onnx data.npz: train with only onnxruntime and numpy."""

import sys

import numpy as np
import onnxruntime as ort

ort.set_default_logger_severity(3)  # or it warns about each input that has a default
session = ort.InferenceSession(sys.argv[1])
data = dict(np.load(sys.argv[2]))
names = [output.name for output in session.get_outputs()]

# Arrays are cut along the axis named batch, else their first. A scalar goes to every batch.
shapes = {x.name: x.shape for x in session.get_inputs()}
axes = {
    name: next((i for i, size in enumerate(shapes.get(name, [])) if "batch" in str(size)), 0)
    for name, array in data.items()
    if array.ndim
}
samples = min(data[name].shape[axis] for name, axis in axes.items())
fixed = [shapes[name][axis] for name, axis in axes.items() if shapes.get(name)]
fixed = next((size for size in fixed if isinstance(size, int)), 0)  # the only batch that it takes
size = fixed or 8

state = {}
for start in range(0, samples - (fixed and samples % fixed), size):
    rows = range(start, min(start + size, samples))
    batch = data | {name: data[name].take(rows, axis) for name, axis in axes.items()}
    results = dict(zip(names, session.run(None, batch | state), strict=True))
    state = {f"state/{name[5:]}": results[name] for name in names if name.startswith("next/")}
    print(results["loss"])
np.savez("state.npz", **state)
