"""The command line of the programs that fill a folder."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path

import onnx_ops


def run(write: Callable[[Path], Iterable[str]], description: str | None) -> None:
    """Call `write` on the folder that the command line names, and print what it reports."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, metavar="DIR", help="made if it does not exist")
    folder = parser.parse_args().folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for line in write(folder):
            print(line)
    except OSError as error:
        parser.exit(2, f"error: cannot write {error.filename!r}: {error.strerror}\n")
    except onnx_ops.OnnxOpsError as error:
        parser.exit(2, f"error: {error}\n")
