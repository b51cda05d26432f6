"""The process that runs onnxruntime for the validator, so that a crash there ends only it."""

import json
import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from onnx_ops import runtime
from onnx_ops.errors import OnnxOpsError

# In place of a provider: the CPU with the native kernels, which "cpu" here is without.
NATIVE = "native"


@dataclass(frozen=True)
class Target:
    """A file, and how to run it. `profile` is a path prefix for onnxruntime's profiler."""

    path: str
    provider: str = "cpu"
    optimised: bool = True
    profile: str | None = None


class Service:
    """The requests. One session is kept, because one large model is enough for memory."""

    def __init__(self) -> None:
        self.close()

    def close(self) -> None:
        self._target: Target | None = None
        self._session: ort.InferenceSession = None

    def check(self, path: str) -> None:
        onnx.checker.check_model(path)

    def open(self, target: Target) -> None:
        if target == self._target:
            return
        self.close()
        options = runtime.session_options()
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not target.optimised:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if target.profile is not None:
            options.enable_profiling, options.profile_file_prefix = True, target.profile
        native = target.provider == NATIVE
        provider = "cpu" if native else target.provider
        self._session = runtime.open_session(
            target.path, provider, options, native=native, tf32=False
        )
        self._target = target

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, feeds), strict=True))

    def placement(self) -> dict[str, tuple[str, str]]:
        """The operator and the provider of each node that has run, by a key for the node."""
        events = json.loads(Path(self._session.end_profiling()).read_bytes())
        self.close()
        return {
            f"{event['name']}/{args['node_index']}": (args["op_name"], args["provider"])
            for event in events
            if "provider" in (args := event.get("args", {}))
        }

    def answer(self, request: str, *arguments: Any) -> tuple[str | None, Any]:
        """An error message or `None`, and the result."""
        try:
            return None, getattr(self, request)(*arguments)
        except OnnxOpsError as error:
            return f"{error.cause}. {error.remedy}" if error.remedy else error.cause, None
        except Exception as error:  # onnxruntime's, or one from a user's Python op
            return runtime.explain(error) or type(error).__name__, None


def serve() -> None:
    """Answer the parent's requests until it closes the pipe. Only the parent's data is read."""
    service, replies = Service(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not get into the replies
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        pickle.dump(service.answer(*pickle.load(sys.stdin.buffer)), replies, protocol=5)
        replies.flush()
