"""python train_numpy.py step.onnx data.npz: train with only onnxruntime and numpy."""

import sys

import numpy as np
import onnxruntime as ort

ort.set_default_logger_severity(3)  # or it warns about each input that has a default
session = ort.InferenceSession(sys.argv[1])
data = dict(np.load(sys.argv[2]))
names = [output.name for output in session.get_outputs()]

state = {}
for start in range(0, len(data["labels"]), 8):
    batch = {name: array[start : start + 8] for name, array in data.items()}
    results = dict(zip(names, session.run(None, batch | state), strict=True))
    state = {f"state/{name[5:]}": results[name] for name in names if name.startswith("next/")}
    print(results["loss"])
np.savez("state.npz", **state)
