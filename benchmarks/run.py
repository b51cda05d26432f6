"""`python -m benchmarks [WORD...]` times the cases whose names hold one of the words, or all."""

import argparse
import gc
import importlib
import multiprocessing
import os
import re
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks import report
from benchmarks.harness import OURS, THREADS, TORCH, Case, measure, speedup

MODULES = ["operators", "ragged", "models", "jacobians"]


def all_cases() -> dict[str, Case]:
    modules = (importlib.import_module(f"benchmarks.{name}") for name in MODULES)
    return {case.name: case for module in modules for case in module.CASES}


def prepared(name: str) -> Case:
    import torch

    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    return all_cases()[name]


def timings(name: str) -> dict[str, list[float]]:
    return measure(prepared(name))


def resident_megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def peak_memory(name: str, side: str) -> float:
    """What one side holds while it runs, weights included, above what the libraries take."""
    case = prepared(name)
    for module in case.imports:
        importlib.import_module(module)
    before = resident_megabytes("VmRSS")
    run = case.sides[side]()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    for _ in range(3):
        run()
    return resident_megabytes("VmHWM") - before


def in_new_processes(function, *calls):
    """The result for each tuple of arguments in `calls`. They run side by side."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(calls), context, max_tasks_per_child=1) as pool:
        return [job.result() for job in [pool.submit(function, *call) for call in calls]]


def usual_allocator():
    """The settings that make timing fair would keep freed memory resident."""
    usual = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    return mock.patch.dict(os.environ, usual, clear=True)


def peaks(name: str) -> dict[str, float]:
    with usual_allocator():
        ours, theirs = in_new_processes(peak_memory, (name, OURS), (name, TORCH))
    return {OURS: ours, TORCH: theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--no-memory", action="store_true", help="skip the runs for peak memory")
    parser.add_argument("--chart", type=Path, help="also draw the ratios to this file")
    args = parser.parse_args()
    cases = [c for c in all_cases().values() if any(w in c.name for w in args.words or [""])]
    rows = []
    print(report.HEADER)
    for case in cases:
        (times,) = in_new_processes(timings, (case.name,))
        memory = {} if args.no_memory else peaks(case.name)
        ratios = {peer: speedup(times, peer) for peer in times if peer != OURS}
        seconds = {side: statistics.median(values) for side, values in times.items()}
        rows.append(report.Row(case.name, case.target, seconds, ratios, memory))
        print(rows[-1].as_markdown(), flush=True)
    if args.chart:
        report.draw(rows, args.chart)
