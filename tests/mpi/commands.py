"""A job that runs one `onnx-ops` command after another, each a line of lines.txt."""

from pathlib import Path

from tests.mpi.launching import hand_back
from tests.training.models import command

if __name__ == "__main__":
    from mpi4py.MPI import COMM_WORLD as WORLD

    statuses = []
    for line in Path("lines.txt").read_text().splitlines():
        statuses.append(command(*line.format(rank=WORLD.rank).split()))
    hand_back(WORLD, statuses)
