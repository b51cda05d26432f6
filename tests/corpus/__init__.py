"""Ten real models. `python -m tests.corpus.build` puts them in build/corpus."""

from pathlib import Path

FOLDER = Path(__file__).parents[2] / "build" / "corpus"
SMALL = ["ppocrv4_rec", "ppocrv4_det", "crnn", "deepspeech2", "conformer", "unet"]
LARGE = ["minilm", "resnet50", "whisper_encoder", "wav2vec2"]


def model_path(name):
    return FOLDER / name / "model.onnx"
