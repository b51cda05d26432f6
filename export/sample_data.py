"""Write small data sets to try `onnx-ops train` on, each with new samples to test the result.

The requests of `chats`, `tickets` and `clips` are model-written, and so model-labelled. `clips`
needs the program espeak-ng, and `photos` needs scikit-learn, whose handwritten digits they are
(E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0).
"""

import argparse
import csv
import itertools
import json
import random
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

# No team's name gives its topic away, so a model cannot know the answers beforehand.
TEAMS = {
    "Heron": "my invoice, a double charge, my refund, the monthly fee, my card payment",
    "Basalt": "my parcel, a late delivery, the courier, the tracking number, a lost package",
    "Juniper": "my password, logging in, my locked account, the sign-in code, my username",
    "Comet": "the app crashing, an error message, a frozen screen, a software bug, the update",
    "Walnut": "the wifi, my router, a slow connection, the internet signal, the network cable",
    "Lagoon": "my flight, a hotel booking, my train ticket, a rental car, my holiday trip",
}
REQUESTS = (
    "I need help with {}.",
    "Who can I ask about {}?",
    "There is a problem with {}.",
    "Please look into {}.",
    "I have a question about {}.",
    "Can somebody deal with {} today?",
    "I am writing because of {}.",
    "Hello, it is about {} again.",
)
# Only the tests have these wordings.
NEW_REQUESTS = ("Where should I report {}?", "Good morning, any news on {}?", "I worry about {}.")
VOICES = ("en-us", "en-gb", "en-gb-scotland", "en-us+f3", "en-gb+f2")


def requests(seed: int) -> dict[str, list[tuple[str, str]]]:
    """240 requests with their teams to train on, and 30 to test."""
    rng = random.Random(seed)
    topics = [(topic, team) for team, listed in TEAMS.items() for topic in listed.split(", ")]
    train = [(text.format(topic), team) for (topic, team) in topics for text in REQUESTS]
    test = [(rng.choice(NEW_REQUESTS).format(topic), team) for topic, team in topics]
    return {"": rng.sample(train, len(train)), "_test": test}


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        dialect = "excel-tab" if path.suffix == ".tsv" else "excel"
        csv.writer(file, dialect).writerows(itertools.chain([header], rows))


def chats(folder: Path, seed: int = 0) -> None:
    for part, pairs in requests(seed).items():
        with (folder / f"chats{part}.jsonl").open("w", encoding="utf-8") as file:
            for text, team in pairs:
                answer = {"role": "assistant", "content": f"Please ask team {team}."}
                messages = [{"role": "user", "content": text}, answer]
                print(json.dumps({"messages": messages}), file=file)


def tickets(folder: Path, seed: int = 0) -> None:
    for part, pairs in requests(seed).items():
        write_table(folder / f"tickets{part}.csv", ["text", "label"], pairs)


def clips(folder: Path, seed: int = 0) -> None:
    """48 requests to train on and 30 to test, in synthetic voices."""
    (folder / "clips").mkdir(exist_ok=True)
    for part, pairs in requests(seed).items():
        rows = [(f"clips/{n:02}{part}.wav", text) for n, (text, _) in enumerate(pairs[:48])]
        for (path, text), voice in zip(rows, itertools.cycle(VOICES)):
            subprocess.run(["espeak-ng", "-v", voice, "-w", folder / path, text], check=True)
        write_table(folder / f"clips{part}.tsv", ["path", "text"], rows)


def photos(folder: Path, seed: int = 0) -> None:
    """30 images of each digit to train on, and 10 to test."""
    from PIL import Image
    from sklearn.datasets import load_digits

    digits, rng = load_digits(), random.Random(seed)
    for digit, name in enumerate("zero one two three four five six seven eight nine".split()):
        for number, ink in enumerate(rng.sample([*digits.images[digits.target == digit]], 40)):
            path = folder / ("photos" if number < 30 else "photos_test") / name / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            image = Image.fromarray((255 - ink * 255 / 16).astype("uint8"))
            image.resize((64, 64), Image.Resampling.BICUBIC).save(path)


WRITERS = {write.__name__: write for write in (chats, tickets, clips, photos)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=WRITERS)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(), help="default: here")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    WRITERS[arguments.kind](arguments.folder, arguments.seed)
