"""Synthetic tasks that the networks learn in seconds. A batch has the loss's inputs too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphs import classifier, recogniser, translator
from onnx_ops import ops

Array = NDArray[Any]
Batch = dict[str, Array]

START, END, IGNORED = 0, 1, -100
_SOUNDS = np.random.default_rng(0).normal(size=(recogniser.CLASSES, recogniser.FEATURES))


def utterances(rng: np.random.Generator, size: int, *, padded: bool = False) -> Batch:
    """For the recogniser: 2 to 6 tokens, each a noisy sound of 2 to 4 frames, between pauses."""
    labels = [rng.integers(1, recogniser.CLASSES, rng.integers(2, 7)) for _ in range(size)]
    frames = []
    for label in labels:
        runs = [np.repeat([token, 0], [rng.integers(2, 5), rng.integers(1, 3)]) for token in label]
        frames.append(rng.normal(_SOUNDS[np.concatenate(runs)], 0.7).astype(np.float32))
    targets = {"labels": _padded(labels, 0), "label_lengths": _lengths(labels)}
    if padded:
        return {"features": _padded(frames, 0), "lengths": _lengths(frames), **targets}
    return {"features": np.concatenate(frames), "offsets": _offsets(frames), **targets}


def reversals(rng: np.random.Generator, size: int) -> Batch:
    """For the translator: 2 to 7 words, whose translation is the same words backwards."""
    sources = [rng.integers(2, translator.VOCABULARY, rng.integers(2, 8)) for _ in range(size)]
    return {
        "source": np.concatenate(sources),
        "offsets": _offsets(sources),
        "previous": _padded([np.append(START, words[::-1]) for words in sources], END),
        "labels": _padded([np.append(words[::-1], END) for words in sources], IGNORED),
    }


def texts(rng: np.random.Generator, size: int) -> Batch:
    """For the classifier: the class shows only in the order of three key words among others."""
    phrases = np.array([[0, 1, 2], [2, 1, 0], [1, 0, 2], [2, 0, 1]])
    labels = rng.integers(0, classifier.CLASSES, size)
    words = []
    for label in labels:
        filler = rng.integers(3, classifier.VOCABULARY, rng.integers(1, 20))
        words.append(np.insert(filler, rng.integers(len(filler) + 1), phrases[label]))
    return {"words": np.concatenate(words), "offsets": _offsets(words), "labels": labels}


def _lengths(sequences: Sequence[Array]) -> Array:
    return np.array([len(sequence) for sequence in sequences], np.int64)


def _offsets(sequences: Sequence[Array]) -> Array:
    return ops.lengths_to_offsets(_lengths(sequences))


def _padded(sequences: Sequence[Array], fill: int) -> Array:
    shape = (len(sequences), max(map(len, sequences)), *sequences[0].shape[1:])
    padded = np.full(shape, fill, sequences[0].dtype)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded
