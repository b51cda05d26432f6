"""A loss and a batch for each real model."""

import numpy as np

from onnx_ops import Loss
from tests.corpus import model_path

LOSSES = {
    "ppocrv4_rec": "ctc",
    "ppocrv4_det": "bce",
    "crnn": "ctc",
    "deepspeech2": "ctc",
    "conformer": "ctc",
    "unet": Loss("cross-entropy", class_axis=1),
    "minilm": "mse",
    "resnet50": "cross-entropy",
    "wav2vec2": "ctc",
    "whisper_encoder": "mse",
}


def batch_for(name):
    """The inputs of the model's own case, and random goals for its loss."""
    with np.load(model_path(name).with_name("case.npz")) as case:
        batch = {key.removeprefix("in/"): case[key] for key in case if key.startswith("in/")}
        (shape,) = (case[key].shape for key in case if key.startswith("cotangent/"))
    rng, size = np.random.default_rng(0), len(next(iter(batch.values())))
    if LOSSES[name] == "ctc":
        lengths = rng.integers(2, 6, size)
        return batch | {"labels": rng.integers(1, 29, (size, 5)), "label_lengths": lengths}
    if LOSSES[name] in ("bce", "mse"):
        return batch | {"targets": np.float32(rng.random(shape) < 0.5)}
    return batch | {"labels": rng.integers(0, shape[1], (size, *shape[2:]))}
