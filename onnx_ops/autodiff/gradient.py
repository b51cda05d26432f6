"""Add gradient outputs to a graph, under the names that users rely on."""

import gc
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir

from onnx_ops.autodiff.cotangents import or_zeros
from onnx_ops.autodiff.manifest import Manifest
from onnx_ops.autodiff.rewrite.apply import rewrite_for_gradient
from onnx_ops.autodiff.walk import backward
from onnx_ops.errors import GradientError
from onnx_ops.graph.builder import Tensor, constant, op
from onnx_ops.graph.helpers import assume_shape, fails_if
from onnx_ops.graph.schemas import BASE_OPSET, IR_VERSION
from onnx_ops.graph.shapes.symbols import Symbol
from onnx_ops.graph.writing.serialize import build_ir


def gradients(of: Tensor, wrt: Sequence[Tensor], cotangent: Tensor | None = None) -> list[Tensor]:
    """d sum(`of` * `cotangent`) / d each of `wrt`. Without a cotangent, `of` is summed."""
    for tensor in (of, *wrt):
        if tensor.facts.dtype is not None and not tensor.is_float:
            raise GradientError(f"{tensor} is not floating-point, so it has no gradient")
    if cotangent is None:
        cotangent = op.Expand(constant(1, of.dtype), op.Shape(of))
    found = backward({of: assume_shape(cotangent, of.facts.shape)}, wrt)
    return [or_zeros(g, tensor) for g, tensor in zip(found, wrt, strict=True)]


def cotangent_input(name: str, of: Tensor) -> tuple[Tensor, Tensor]:
    """A graph input for the cotangent of `of`, and its value once its shape is checked."""
    shape = of.facts.shape
    # Its own symbols: until it is checked, nothing proves that it has the shape of `of`.
    dims = shape and tuple(dim if isinstance(dim, int) else Symbol(dim.label) for dim in shape)
    given = Tensor(replace(of.facts, shape=dims, known=None), name=name)
    if of.facts.container is not None or (shape is not None and dims == shape):
        return given, given
    wanted = op.Shape(of)
    zero = fails_if(~op.Equal(op.Shape(given), wanted), f"{name} must have the shape of its output")
    return given, op.Reshape(given, wanted + zero, allowzero=1)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A growing graph holds no garbage, yet looking for some takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def gradient_model(
    inputs: Sequence[Tensor],
    outputs: Mapping[str, Tensor],
    of: str,
    wrt: Mapping[str, Tensor],
    *,
    is_loss: bool = False,
    opset: int = BASE_OPSET,
    ir_version: int = IR_VERSION,
    metadata: Mapping[str, str] | None = None,
) -> ir.Model:
    """The model with the input `<of>_grad`, unless `is_loss`, and the outputs `<name>_grad`.

    A name that is taken, as when a gradient graph is differentiated again, gets `_2`, `_3`, ...
    The tensors are streamlined in place, so they must not be differentiated again afterwards.
    """
    taken = {*(str(x.name) for x in inputs), *outputs, *wrt}

    def claim(name: str) -> str:
        suffixes = itertools.chain([""], (f"_{n}" for n in itertools.count(2)))
        free = next(wish for s in suffixes if (wish := f"{name}_grad{s}") not in taken)
        taken.add(free)
        return free

    cotangent_name = cotangent = None
    if not is_loss:
        cotangent_name = claim(of)
        given, cotangent = cotangent_input(cotangent_name, outputs[of])
        inputs = [*inputs, given]
    names = {name: claim(name) for name in wrt}
    rewrite_for_gradient(outputs.values(), list(wrt.values()))
    found = gradients(outputs[of], list(wrt.values()), cotangent)
    results = dict(outputs)
    for (name, tensor), g in zip(wrt.items(), found, strict=True):
        if tensor.node is not None:
            results.setdefault(name, tensor)
        results[names[name]] = g
    metadata = {**(metadata or {}), **Manifest(of, cotangent_name, names).as_metadata()}
    weights = [tensor for tensor in wrt.values() if tensor.data is not None]
    return build_ir(
        inputs, results, opset=opset, metadata=metadata, keep=weights, ir_version=ir_version
    )
