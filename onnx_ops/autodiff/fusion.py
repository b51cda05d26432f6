"""Groups of nodes that are written as one local function, which a native kernel can replace.

onnxruntime inlines a function that has no kernel, so a file runs the same nodes as without it. The
importer inlines them too. A name stands for one computation for good: a library meets older files.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from onnx_ops.autodiff.scheduling import delay_until_cotangent
from onnx_ops.graph.control import Results, as_list, call
from onnx_ops.graph.nodes import Tensor, next_serial
from onnx_ops.graph.schemas import FUSED_DOMAIN
from onnx_ops.graph.scopes import MAIN, current_scope

# Set while a gradient is built for running. Transformations that go on to read its nodes leave it.
fusing: ContextVar[bool] = ContextVar("fusing", default=False)


def can_fuse(*tensors: Tensor) -> bool:
    """Kernels exist for float32 values, int64 indices and packed levels, of known rank."""
    return fusing.get() and all(
        x.facts.shape is not None and x.facts.dtype in (np.float32, np.int64, np.uint8)
        for x in tensors
    )


def fused(name: str, body: Callable[..., Results], *inputs: Tensor, **attrs: Any) -> list[Tensor]:
    """`body(*inputs)`, as the function `name` if that can have a kernel, which reads `attrs`.

    Only the last outputs cost nothing where they go unused.
    """
    if not can_fuse(*inputs):
        return as_list(body(*inputs))
    return call(body, inputs, name=name, domain=FUSED_DOMAIN, attrs=attrs)


def fused_gradient(
    name: str,
    body: Callable[..., Results],
    g: Tensor,
    saved: Sequence[Tensor],
    *others: Tensor,
    **attrs: Any,
) -> list[Tensor]:
    """`fused` for `body(g, *saved, *others)`, whose work on `saved` activations waits for `g`."""
    if current_scope.get() is not MAIN or not can_fuse(g, *saved, *others):
        return fused(name, body, g, *saved, *others, **attrs)

    def timely(g: Tensor, *rest: Tensor) -> list[Tensor]:
        since, activations = next_serial(), set(rest[: len(saved)])
        return delay_until_cotangent(as_list(body(g, *rest)), since, g, activations, g.scope)

    return fused(name, timely, g, *saved, *others, **attrs)
