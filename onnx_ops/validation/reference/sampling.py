"""Interpolation at computed positions, for which onnx.reference uses float32."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_ops.validation.reference.indexing import cubic_weights
from onnx_ops.validation.reference.kernels import Call, kernel


def _reflected(at: Any, low: float, high: float) -> Any:
    span = high - low
    return high - np.abs((at - low) % (2 * span) - span) if span else np.zeros_like(at) + low


def _taps(at: Any, size: int, mode: str, padding: str, edge: float) -> list[tuple[Any, Any]]:
    """Indices along one axis, and their weights. The image ends `edge` past its outer samples."""
    if mode == "nearest":
        taps = [(np.rint(at), np.ones_like(at))]
    else:
        cubic = "cubic" in mode
        indices = [np.floor(at) + offset for offset in range(-cubic, 2 + cubic)]
        distances = [np.abs(at - index) for index in indices]
        weights = [cubic_weights(d, -0.75) if cubic else 1 - d for d in distances]
        taps = list(zip(indices, weights, strict=True))
    if padding == "reflection":
        taps = [(_reflected(index, -edge, size - 1 + edge), weight) for index, weight in taps]
    elif padding == "zeros":
        taps = [(index, weight * ((index >= 0) & (index < size))) for index, weight in taps]
    return [(index.clip(0, size - 1).astype(np.int64), weight) for index, weight in taps]


def _sampled(x: Any, positions: Sequence[Any], mode: str, padding: str, edge: float) -> Any:
    """`x[N, C, ...]` at one array `[N, ...]` of positions for each spatial axis."""
    pairs = zip(positions, x.shape[2:], strict=True)
    per_axis = [_taps(at, size, mode, padding, edge) for at, size in pairs]
    batch = np.arange(len(x)).reshape(-1, *[1] * (positions[0].ndim - 1))
    total: Any = 0
    for corner in itertools.product(*per_axis):
        indices, weights = zip(*corner, strict=True)
        total += np.moveaxis(x, 1, -1)[(batch, *indices)] * np.prod(weights, 0)[..., None]
    return np.moveaxis(total, -1, 1)


@kernel("GridSample")
def grid_sample(call: Call, x: Any, grid: Any) -> Any:
    edge, padding = 0 if call.attrs["align_corners"] else 0.5, call.attrs["padding_mode"]
    positions = [
        (grid[..., -1 - axis] + 1) / 2 * (size - 1 + 2 * edge) - edge
        for axis, size in enumerate(x.shape[2:])
    ]
    if padding == "reflection" and call.attrs["mode"] == "nearest":  # ties round afterwards
        pairs = zip(positions, x.shape[2:], strict=True)
        positions = [_reflected(at, -edge, size - 1 + edge) for at, size in pairs]
    return _sampled(x, positions, call.attrs["mode"], padding, edge).astype(x.dtype)


@kernel("DeformConv")
def deform_conv(call: Call, x: Any, w: Any, offset: Any, bias: Any = None, mask: Any = None) -> Any:
    rank, attrs, groups = x.ndim - 2, call.attrs, call.attrs["offset_group"]
    strides, dilations = (attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads, outer = attrs.get("pads") or [0] * rank, offset.shape[2:]
    # Each offset group is sampled as a batch of its own: [N * group, tap, axis, ...].
    offset = offset.reshape(len(x) * groups, -1, rank, *outer)
    taps = np.indices(w.shape[2:]).reshape(rank, -1, *[1] * rank)
    positions = [
        offset[:, :, axis] + start * strides[axis] - pads[axis] + taps[axis] * dilations[axis]
        for axis, start in enumerate(np.indices(outer))
    ]
    columns = _sampled(x.reshape(len(offset), -1, *x.shape[2:]), positions, "linear", "zeros", 0)
    if mask is not None:
        columns = columns * mask.reshape(len(offset), 1, -1, *outer)
    rows = w.reshape(attrs["group"], len(w) // attrs["group"], -1)
    y = (rows @ columns.reshape(len(x), len(rows), rows.shape[2], -1)).reshape(len(x), -1, *outer)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)
