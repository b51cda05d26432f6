"""Time our side and its peers in one run, alternating, after checking that they agree.

A module of cases has `CASES: list[Case]`. `python -m benchmarks NAME...` runs those that match.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort

from onnx_ops import runtime

OURS, TORCH = "onnx_ops", "PyTorch"
THREADS = 2

# One timed call. It returns the arrays that must agree between the sides, in one order.
Run = Callable[[], Sequence[object]]


@dataclass(frozen=True)
class Case:
    """`sides` maps `OURS`, `TORCH` and other peers to functions that prepare a `Run`.

    A peer whose preparation raises `ImportError` is left out. `target` is the speed to reach, in
    multiples of PyTorch's; `tolerance` bounds the relative L2 difference of all results together.
    `imports` are loaded before memory is counted.
    """

    name: str
    target: float
    sides: Mapping[str, Callable[[], Run]]
    tolerance: float = 1e-3
    imports: Sequence[str] = ()


def ort_run(
    model: onnx.ModelProto, feeds: Mapping[str, np.ndarray], outputs: Sequence[str] | None = None
) -> Run:
    """Run `model` with the options that `onnx_ops.session` uses."""
    options = runtime.session_options(threads=THREADS)
    # Otherwise our idle threads spin while the peer is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(outputs, dict(feeds))


def difference(ours: Sequence[object], theirs: Sequence[object]) -> float:
    pairs = [(np.ravel(a), np.ravel(b)) for a, b in zip(ours, theirs, strict=True)]
    error = np.linalg.norm([np.linalg.norm(a - b) for a, b in pairs])
    return float(error / np.linalg.norm([np.linalg.norm(b) for _, b in pairs]))


def measure(case: Case, seconds: float = 4.0) -> dict[str, list[float]]:
    """Each side's seconds per call, round by round."""
    runs = {}
    for side, prepare in case.sides.items():
        try:
            runs[side] = prepare()
        except ImportError:
            if side in (OURS, TORCH):
                raise
    results = {side: run() for side, run in runs.items()}
    for side, theirs in results.items():
        if not (error := difference(results[OURS], theirs)) <= case.tolerance:
            raise AssertionError(f"{case.name}: {side} differs from us by {error:.1e}")
    del results
    calls = {side: max(1, round(0.05 / _timed(run, 2))) for side, run in runs.items()}
    times: dict[str, list[float]] = {side: [] for side in runs}
    deadline = time.perf_counter() + seconds
    while len(times[OURS]) < 7 or time.perf_counter() < deadline:
        for side, run in runs.items():
            time.sleep(0.02)  # lets the previous side's threads stop spinning
            times[side].append(_timed(run, calls[side]))
    return times


def _timed(run: Run, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def speedup(times: Mapping[str, Sequence[float]], peer: str) -> float:
    """The median, over the rounds, of the peer's time over ours."""
    return statistics.median(b / a for a, b in zip(times[OURS], times[peer], strict=True))
