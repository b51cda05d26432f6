"""Call onnxruntime in another process, where a crash or an endless loop becomes an error."""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_ops.errors import OnnxOpsError
from onnx_ops.graph.files.models import save
from onnx_ops.validation.process.worker import Service, Target

_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; import {Service.__module__} as w; w.serve()"
# Reading and optimising a model of many gigabytes is slow, but it does not loop for ever.
_LOAD_SECONDS = 600


class RunError(OnnxOpsError):
    """onnxruntime refused a model or its inputs."""


class Crash(RunError):
    """onnxruntime ended its process, or did not finish."""


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-c", _SERVE, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def ask(self, request: tuple[Any, ...], seconds: float) -> Any:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests is not None and replies is not None
        alarm = threading.Timer(seconds, self.process.kill)
        alarm.start()
        try:
            pickle.dump(request, requests, protocol=5)
            requests.flush()
            return pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            alarm.join(0.1)
            if not alarm.is_alive():
                raise Crash(f"onnxruntime did not finish in {seconds:g} s") from None
            how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise Crash(f"onnxruntime crashed ({how})") from None
        finally:
            alarm.cancel()

    def stop(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError, ValueError):
            self.process.communicate()


# Starting a worker takes longer than checking a small model. A forked child has its own list.
_idle: defaultdict[int, list[_Worker]] = defaultdict(list)


@atexit.register
def _stop_idle_workers() -> None:
    for worker in _idle.pop(os.getpid(), []):
        worker.stop()


class Sandbox:
    """With `in_process`, nothing is isolated: users' Python ops exist only in this process."""

    def __init__(self, folder: Path, seconds: float, in_process: bool) -> None:
        self.folder, self.seconds = folder, seconds
        self._service = Service() if in_process else None
        self._worker: _Worker | None = None
        self._files = 0

    def write(self, model: ir.Model) -> str:
        """The path of a scratch copy."""
        self._files += 1
        path = self.folder / f"model-{self._files}.onnx"
        save(model, path, external_data=True)
        return str(path)

    def delete(self, path: str) -> None:
        """Give back the room of a scratch copy."""
        for file in (path, f"{path}.data"):
            with contextlib.suppress(OSError):  # on Windows, its session still holds it
                Path(file).unlink()

    def check(self, path: str) -> None:
        self._ask(_LOAD_SECONDS, "check", path)

    def open(self, target: Target) -> None:
        self._ask(_LOAD_SECONDS, "open", target)

    def run(self, target: Target, feeds: Mapping[str, Any]) -> dict[str, Any]:
        self.open(target)
        outputs: dict[str, Any] = self._ask(self.seconds, "run", dict(feeds))
        return outputs

    def placement(self, path: str, provider: str, feeds: Mapping[str, Any]) -> Any:
        self.run(Target(path, provider, profile=str(self.folder / "profile")), feeds)
        return self._ask(self.seconds, "placement")

    def release(self) -> None:
        if self._worker is not None:
            with contextlib.suppress(RunError):
                self._ask(self.seconds, "close")
        if self._worker is not None:
            _idle[os.getpid()].append(self._worker)

    def _ask(self, seconds: float, *request: Any) -> Any:
        if self._service is not None:
            error, result = self._service.answer(*request)
        else:
            worker, self._worker = self._worker or _idle_or_new_worker(), None
            try:
                error, result = worker.ask(request, seconds)
            except BaseException:  # also after Ctrl-C, its next reply would be a stale one
                worker.stop()
                raise
            self._worker = worker
        if error is not None:
            raise RunError(error)
        return result


def _idle_or_new_worker() -> _Worker:
    with contextlib.suppress(IndexError):
        while (worker := _idle[os.getpid()].pop()).process.poll() is not None:
            worker.stop()
        return worker
    return _Worker()


@contextlib.contextmanager
def sandbox(seconds: float, in_process: bool) -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory(prefix="onnx_ops-", ignore_cleanup_errors=True) as folder:
        box = Sandbox(Path(folder), seconds, in_process)
        try:
            yield box
        finally:
            box.release()
