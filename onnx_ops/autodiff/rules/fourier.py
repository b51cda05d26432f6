"""Fourier transforms. The last axis holds a real number, or a real and an imaginary part."""

import numpy as np

from onnx_ops.autodiff.registry import Gradients, lowering, vjp
from onnx_ops.autodiff.rules._pointwise import indicator
from onnx_ops.autodiff.rules._routing import at_opset
from onnx_ops.graph import Node, Size, Tensor, arange, as_tensor, op, vector

_AXIS_BECAME_AN_INPUT = 20


def _dft(opset: int, x: Tensor, axis: Size, **attrs: int) -> Tensor:
    if opset < _AXIS_BECAME_AN_INPUT:
        return at_opset(opset, "DFT", x, axis=axis, **attrs)
    return at_opset(opset, "DFT", x, None, axis, **attrs)


def _length(x: Tensor, axis: Size) -> Tensor:
    return op.Gather(op.Shape(x), axis)


def _with_length(x: Tensor, axis: Size, length: Tensor) -> Tensor:
    """`x`, cut short or filled with zeros at the end of an axis."""
    return op.Pad(x, vector(0, length - _length(x, axis)), None, vector(axis))


@vjp("DFT")
def dft(node: Node, g: Tensor) -> Tensor:
    x, given_length, given_axis = node.input, node.optional(1), node.optional(2)
    axis: Size = (node.attr("axis", -2) if given_axis is None else given_axis) % x.rank
    if node.attr("inverse"):
        length = _length(g, axis)
        g = _dft(node.opset, g, axis) / length.astype(g.dtype)
        if node.attr("onesided"):
            g = g * _uses_of_each_bin(length, _length(x, axis), axis, g)
    else:
        length = _length(x, axis) if given_length is None else given_length.astype(np.int64)
        spectrum = _with_length(g, axis, length)
        g = _dft(node.opset, spectrum, axis, inverse=1) * length.astype(g.dtype)
    return _with_length(g, axis, _length(x, axis))[..., : x.size(-1)]


def _uses_of_each_bin(length: Tensor, given: Tensor, axis: Size, like: Tensor) -> Tensor:
    """How often the inverse of a one-sided spectrum reads each bin: the upper half is a mirror."""
    bins, read = arange(length), op.Min(given, length // 2 + 1)
    # At an even length, onnxruntime takes the last bin that it reads to be the middle one.
    mirrored = (bins > 0) & (bins < read - 1 + length % 2)
    uses = indicator(bins < read, like) + indicator(mirrored, like)
    return op.Reshape(uses, op.Where(op.Equal(np.arange(like.rank), as_tensor(axis)), length, 1))


@lowering("STFT")
def short_time_transform(node: Node) -> Tensor:
    signal, step = node.operands[:2]
    window, given_length = node.optional(2), node.optional(3)
    if signal.rank == 2:
        signal = signal.unsqueeze(2)
    length = signal.size(1) if window is None else window.size(0)
    if given_length is not None:
        length = given_length.astype(np.int64).reshape()
    starts = op.Range(0, signal.size(1) - length + 1, step.astype(np.int64).reshape())
    frames = signal[:, starts.unsqueeze(1) + arange(length)]
    if window is not None:
        frames = frames * window.unsqueeze(1)
    return _dft(node.opset, frames, 2, onesided=node.attr("onesided"))


@vjp("MelWeightMatrix")
def mel_weight_matrix(node: Node, g: Tensor) -> Gradients:
    return [None] * len(node.inputs)  # the band edges are rounded to whole bins
