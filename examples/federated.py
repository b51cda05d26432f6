"""python federated.py model.onnx tuned.onnx site1.npz site2.npz ...: federated averaging.

Each site trains a classifier on its own `labels`, and only weights leave it.
"""

import sys

import numpy as np

import onnx_ops

ROUNDS, LOCAL_STEPS = 10, 5

model, output, *files = sys.argv[1:]
data = [dict(np.load(file)) for file in files]
samples = [len(own["labels"]) for own in data]
sgd = onnx_ops.Optimizer("sgd", momentum=0)
sites = [onnx_ops.Trainer(model, loss="cross-entropy", optimizer=sgd, lr=0.1) for _ in files]

for _ in range(ROUNDS):
    for site, own in zip(sites, data, strict=True):
        for _ in range(LOCAL_STEPS):
            site.step(own)
    sent = [site.weights() for site in sites]
    mean = {name: np.average([x[name] for x in sent], 0, samples) for name in sent[0]}
    for site in sites:
        site.set_weights(mean)
sites[0].save(output)
