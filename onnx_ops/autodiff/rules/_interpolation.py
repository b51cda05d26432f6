"""Interpolation as a weighted sum of nearby samples, one axis at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx_ops.autodiff.rules._pointwise import indicator
from onnx_ops.graph import Size, Tensor, constant, op
from onnx_ops.graph.helpers import count_of


class Taps(NamedTuple):
    """Which samples a position reads, along a last axis, and how much of each."""

    indices: Tensor
    weights: Tensor

    def clamped(self, size: Size) -> "Taps":
        """A sample beyond the edge repeats the edge."""
        return Taps(op.Min(op.Max(self.indices, 0), size - 1), self.weights)

    def inside(self, size: Size) -> "Taps":
        """A sample beyond the edge is zero."""
        indices = self.clamped(size).indices
        return Taps(
            indices, self.weights * indicator(op.Equal(indices, self.indices), self.weights)
        )

    def normalised(self) -> "Taps":
        total = self.weights.sum(-1, keepdims=True)
        return Taps(self.indices, self.weights / op.Where(op.Equal(total, 0), 1, total))


def nearest_taps(position: Tensor) -> Taps:
    indices = op.Round(position).astype(np.int64).unsqueeze(-1)
    return Taps(indices, op.Expand(constant(1, position.dtype), op.Shape(indices)))


def linear_taps(position: Tensor) -> Taps:
    below, fraction = _split(position)
    return Taps(below + [0, 1], fraction * [-1, 1] + [1, 0])  # noqa: RUF005


def cubic_taps(position: Tensor, a: float) -> Taps:
    below, fraction = _split(position)
    # Not abs(), whose slope of 0 at whole positions would lose the kernel's curvature.
    distance = fraction * [1, 1, -1, -1] + [1, 0, 1, 2]
    return Taps(below + [-1, 0, 1, 2], cubic_kernel(distance, a))  # noqa: RUF005


def _split(position: Tensor) -> tuple[Tensor, Tensor]:
    position = position.unsqueeze(-1)
    below = op.Floor(position)
    return below.astype(np.int64), position - below


def cubic_kernel(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel, for distances up to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return far + indicator(distance <= 1, distance) * (near - far)


def read_taps(x: Tensor, images: Tensor, axes: Sequence[Taps]) -> tuple[Tensor, Tensor]:
    """The samples of `x[N, C, ...]` as `[..., taps, C]`, and their weights as `[..., taps, 1]`.

    `axes` has the taps of each spatial axis. They and the `images` index broadcast together.
    """
    rows = images.unsqueeze(-1)
    weights = constant([1], x.dtype)
    for axis, taps in enumerate(axes, 2):
        rows = _merged((rows * x.size(axis)).unsqueeze(-1) + taps.indices.unsqueeze(-2))
        weights = _merged(weights.unsqueeze(-1) * taps.weights.unsqueeze(-2))
    channels_last = x.transpose(0, *range(2, x.rank), 1)
    table = channels_last.reshape(count_of(channels_last.sizes()[:-1]), x.size(1))
    return table[rows], weights.unsqueeze(-1)


def interpolate(x: Tensor, images: Tensor, axes: Sequence[Taps]) -> Tensor:
    """As `read_taps`, summed to `[..., C]`."""
    samples, weights = read_taps(x, images, axes)
    return (samples * weights).sum(-2)


def _merged(x: Tensor) -> Tensor:
    *outer, rows, columns = x.sizes()
    return x.reshape(*outer, rows * columns)
