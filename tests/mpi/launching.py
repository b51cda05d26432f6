"""Start real ranks, under the mpiexec of the mpich wheel."""

import os
import pickle
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
MPIEXEC = Path(sysconfig.get_path("scripts"), "mpiexec")
# Only a job that hangs comes near it.
PATIENCE = 240


@contextmanager
def started(ranks, *arguments, folder, **variables):
    """`arguments` are Python's. The job does not outlive the block."""
    command = [MPIEXEC, "-n", ranks, sys.executable, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        [*map(str, command)], cwd=folder, env=environment, text=True, **pipes
    ) as job:
        try:
            yield job
        finally:
            job.terminate()


def ended(job):
    """Its status, and all that it printed."""
    printed, _ = job.communicate(timeout=PATIENCE)
    return job.returncode, printed


def launch(ranks, *arguments, folder, **variables):
    with started(ranks, *arguments, folder=folder, **variables) as job:
        return ended(job)


def results_of(ranks, module, folder):
    """What `module` gave to `hand_back` on each rank."""
    status, printed = launch(ranks, "-m", module.__name__, folder=folder)
    assert status == 0, printed
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(ranks)]


def hand_back(comm, results):
    Path(f"{comm.rank}.pickle").write_bytes(pickle.dumps(results))
