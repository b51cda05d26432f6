"""Sound files with their transcripts."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

from onnx_ops import InputError, read_job
from tests.jobs.models import RATE, VOCABULARY, spoken, write_clips, write_json, write_speech_model
from tests.training.models import run, stored


@pytest.fixture(autouse=True)
def _files():
    write_speech_model()
    write_clips()


def whole_batch(rows):
    Path("clips.tsv").write_text(f"path\ttext\n{rows}")
    data = read_job("wav2vec2.onnx", "clips.tsv", holdout=0).training
    return data.batch(data.rows)


def test_train_learns_to_transcribe(onnx_ops_says):
    flags = "--data clips.tsv --tokenizer vocab.json --lr 0.5 --steps 80"
    printed = onnx_ops_says(f"train wav2vec2.onnx {flags} -o tuned.onnx")
    assert "8 clips to transcribe with CTC (audio in 'path', text in 'text')" in printed
    sound = np.float32(spoken("bba ab"))
    best = run("tuned.onnx", {"input_values": sound[None] / sound.std()})["logits"][0].argmax(1)
    assert "".join([*VOCABULARY][x] for x, _ in itertools.groupby(best) if x) == "BBA|AB"
    old, new = (stored(onnx.load(name)) for name in ("wav2vec2.onnx", "tuned.onnx"))
    np.testing.assert_equal(new["feature_extractor.weight"], old["feature_extractor.weight"])


def test_clips_are_normalised_and_padded_and_the_loss_knows_their_lengths():
    with pytest.warns(UserWarning, match="punctuation .* left out: ! ,"):
        batch = whole_batch("0.wav\tAb\n1.wav\t b,  a!\n")
    assert batch["labels"].tolist() == [[2, 3, 0], [3, 1, 2]]
    assert batch["label_lengths"].tolist() == [2, 3]
    assert batch["logits_lengths"].tolist() == [5, 7]
    short, padding = np.split(batch["input_values"][0], [len(spoken("ab"))])
    assert short.std() == pytest.approx(1, abs=1e-3)
    assert padding.tolist() == [0] * 640


def test_stereo_at_another_rate_gives_the_same_waveform():
    sound = np.sin(np.arange(4800) / 10) * np.hanning(4800) / 2
    soundfile.write("0.wav", sound[::3], RATE)
    soundfile.write("stereo.FLAC", np.stack([sound, sound / 2], 1), 3 * RATE)
    clean, other = whole_batch("0.wav\tab\nstereo.FLAC\tab\n")["input_values"]
    np.testing.assert_allclose(other, clean, atol=1e-3)


def test_the_configuration_decides_the_level():
    write_json("preprocessor_config.json", {"do_normalize": False})
    (sound,) = whole_batch("0.wav\tab\n")["input_values"]
    np.testing.assert_allclose(sound, spoken("ab"), atol=1e-4)


def test_every_bad_clip_is_reported_with_its_line():
    Path("text.wav").write_text("no sound")
    with pytest.raises(InputError) as caught:
        whole_batch("0.wav\tab\ngone.wav\ta\ntext.wav\ta\n0.wav\ta7\n0.wav\taaaa\n")
    causes = ["no file", "damaged", "has no '7'", "too short"]
    rows = str(caught.value).splitlines()[:-1]
    for number, (row, cause) in enumerate(zip(rows, causes, strict=True), 3):
        assert row.startswith(f"clips.tsv, line {number}:")
        assert cause in row


def test_another_model_s_vocabulary_is_refused():
    write_json("vocab.json", VOCABULARY | {"C": 4})
    with pytest.raises(InputError, match="5 tokens, but the model 4 classes"):
        read_job("wav2vec2.onnx", "clips.tsv")
