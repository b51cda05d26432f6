"""Run each how-to page's command on the real model, and score what it saved without onnx_ops.

    python -m benchmarks.jobs [chats tickets photos lines clips]

The data is that of export.sample_data and export.digit_lines, which needs espeak-ng for `clips`.
"""

import argparse
import csv
import itertools
import json
import resource
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download

from export import sample_data
from tests import corpus

SMOLLM2, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "Xenova/all-MiniLM-L6-v2"


def python(*arguments, **options):
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, **options)


def from_corpus(name, file):
    if not corpus.model_path(name).exists():
        python("tests.corpus.build", name, cwd=Path(__file__).parents[1])
    shutil.copyfile(corpus.model_path(name), file)


def session(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options)


def rows(path, dialect="excel"):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, dialect))


def right(pairs):
    return f"{sum(found == wanted for found, wanted in pairs)} of {len(pairs)} right"


def character_errors(pairs):
    errors = 0
    for found, wanted in pairs:
        row = list(range(len(wanted) + 1))
        for i, a in enumerate(found, 1):
            above, row = row, [i]
            for j, b in enumerate(wanted):
                row.append(min(above[j] + (a != b), above[j + 1] + 1, row[j] + 1))
        errors += row[-1]
    return f"{errors / sum(len(wanted) for _, wanted in pairs):.1%} character errors"


def class_of(model, feeds):
    names = json.loads(model.get_modelmeta().custom_metadata_map["labels"])
    return names[model.run(["logits"], feeds)[0].argmax()]


# Each job writes its files, and returns the arguments of `train` and a function that scores.


def chats():
    import onnxruntime_genai as genai

    builder = f"-m {SMOLLM2} -p int4 -e cpu -o smollm2_int4 --extra_options hf_token=false"
    python("onnxruntime_genai.models.builder", *builder.split(), capture_output=True)
    sample_data.chats(Path())

    def score(folder):
        model, pairs = genai.Model(folder), []
        tokenizer, settings = genai.Tokenizer(model), genai.GeneratorParams(model)
        for line in Path("chats_test.jsonl").read_text("utf-8").splitlines():
            question, answer = json.loads(line)["messages"]
            prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps([question])))
            settings.set_search_options(do_sample=False, max_length=len(prompt) + 16)
            generator = genai.Generator(model, settings)
            generator.append_tokens(prompt)
            while not generator.is_done():
                generator.generate_next_token()
            said = tokenizer.decode(generator.get_sequence(0)[len(prompt) :])
            pairs.append((said, answer["content"]))
        return right(pairs)

    return "smollm2_int4/ --data chats.jsonl --lora 8 -o tuned/", score


def tickets():
    from tokenizers import Tokenizer

    shutil.copyfile(hf_hub_download(MINILM, "onnx/model_quantized.onnx"), "minilm_int8.onnx")
    shutil.copyfile(hf_hub_download(MINILM, "tokenizer.json"), "tokenizer.json")
    sample_data.tickets(Path())
    tokenizer = Tokenizer.from_file("tokenizer.json")
    tokenizer.no_padding()

    def score(path):
        model, pairs = session(path), []
        for text, label in rows("tickets_test.csv")[1:]:
            ids = np.array([tokenizer.encode(text).ids])
            feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            pairs.append((class_of(model, feeds), label))
        return right(pairs)

    flags = "--data tickets.csv --tokenizer tokenizer.json --new-head --lora 8"
    return f"minilm_int8.onnx {flags} -o tuned.onnx", score


def photos():
    from PIL import Image

    from_corpus("resnet50", "resnet.onnx")
    sample_data.photos(Path())

    def score(path):
        model, pairs = session(path), []
        for file in Path("photos_test").glob("*/*"):
            image = Image.open(file).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
            pixels = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
            feeds = {"pixel_values": np.float32(pixels).transpose(2, 0, 1)[None]}
            pairs.append((class_of(model, feeds), file.parent.name))
        return right(pairs)

    return "resnet.onnx --data photos/ --new-head -o tuned.onnx", score


def lines():
    from rapidocr_onnxruntime import RapidOCR

    from export.digit_lines import write_lines

    from_corpus("ppocrv4_rec", "rec.onnx")
    write_lines(Path("lines"))

    def score(path):
        reader, pairs = RapidOCR(rec_model_path=path, intra_op_num_threads=1), []
        for name, text in rows("lines/test.txt", "excel-tab"):
            result, _ = reader(f"lines/{name}", use_det=False, use_cls=False)
            pairs.append((result[0][0] if result else "", text))
        return character_errors(pairs)

    return "rec.onnx --data lines/train.txt -o tuned.onnx", score


def clips():
    import soundfile
    import soxr

    from_corpus("wav2vec2", "wav2vec2.onnx")
    shutil.copyfile(hf_hub_download("facebook/wav2vec2-base-960h", "vocab.json"), "vocab.json")
    sample_data.clips(Path())
    tokens = {index: x for x, index in json.loads(Path("vocab.json").read_text()).items()}

    def score(path):
        model, pairs = session(path), []
        for name, text in rows("clips_test.tsv", "excel-tab")[1:]:
            sound = soxr.resample(*soundfile.read(name, dtype="float32"), 16000)
            (logits,) = model.run(
                None, {"input_values": (sound[None] - sound.mean()) / sound.std()}
            )
            heard = "".join(tokens[x] for x, _ in itertools.groupby(logits[0].argmax(1)) if x)
            said = "".join(x if x.isalpha() else " " for x in text.upper())
            pairs.append((" ".join(heard.replace("|", " ").split()), " ".join(said.split())))
        return character_errors(pairs)

    return "wav2vec2.onnx --data clips.tsv --tokenizer vocab.json -o tuned.onnx", score


JOBS = {job.__name__: job for job in (chats, tickets, photos, lines, clips)}


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", help=f"default: {', '.join(JOBS)}")
    names = parser.parse_args().jobs or JOBS
    if unknown := set(names) - {*JOBS}:
        parser.error(f"unknown: {', '.join(unknown)}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            line, score = JOBS[name]()
            arguments, start = line.split(), cpu_seconds()
            python("onnx_ops", "train", *arguments, "--threads", 1)
            print(f"{name}: {cpu_seconds() - start:.0f} s of CPU time on one thread")
            if "--new-head" not in arguments:
                print(f"{name}, before: {score(arguments[0])}")
            print(f"{name}, after: {score(arguments[-1])}", flush=True)


if __name__ == "__main__":
    main()
