"""Resize, with onnxruntime's coordinates. It is a banded matrix along each axis in turn."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.autodiff.rules._banded import times_transposed
from onnx_ops.autodiff.rules._interpolation import Taps, cubic_kernel, cubic_taps, linear_taps
from onnx_ops.autodiff.rules._pointwise import indicator
from onnx_ops.autodiff.rules._routing import same_operator
from onnx_ops.autodiff.walk import pullback, wanted
from onnx_ops.errors import GradientError
from onnx_ops.graph import Node, Size, Tensor, arange, as_tensor, constant, op, vector


@dataclass(frozen=True)
class _Axis:
    """One resized axis. `scale` and the crop's `start` and `end` are float32 scalars."""

    index: int
    size: Size
    new_size: Size
    scale: Tensor
    start: Tensor
    end: Tensor


def _float(size: Size) -> Tensor:
    return as_tensor(size).astype(np.float32)


def _present(x: Tensor | None) -> Tensor | None:
    return None if x is None or x.facts.shape == (0,) else x


@vjp("Resize")
def resize(node: Node, g: Tensor) -> Gradients:
    x, roi, scales = node.input, node.optional(1), node.optional(2)
    x_grad = _sum_of_repeats(node, g)
    if x_grad is None:
        x_grad = g
        for axis in _axes(node, roi, scales):
            x_grad = times_transposed(x_grad, axis.index, _taps(node, axis), axis.size)
    if node.attr("mode") == "nearest" or not (wanted(roi) or wanted(scales)):
        return x_grad, None, None

    def resized(roi: Tensor | None, scales: Tensor | None) -> list[Tensor]:
        y = x
        for axis in _axes(node, roi, scales):
            indices, weights = _taps(node, axis)
            weights = weights.unsqueeze(*range(2, x.rank + 1 - axis.index))
            y = (op.Gather(y, indices, axis=axis.index) * weights).sum(axis.index + 1)
        return [y]

    return x_grad, *pullback(resized, [roi, scales], [g])


def _listed_axes(node: Node) -> list[int]:
    rank = node.input.rank
    return [axis % rank for axis in node.attr("axes") or range(rank)]


def _sum_of_repeats(node: Node, g: Tensor) -> Tensor | None:
    """The gradient, if the node only repeats each pixel a fixed number of times."""
    scales = _present(node.optional(2))
    if node.attr("mode") != "nearest" or scales is None or scales.constant is None:
        return None
    transform, rounding = node.attr("coordinate_transformation_mode"), node.attr("nearest_mode")
    centred = transform in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    factors = np.ones(g.rank)
    factors[_listed_axes(node)] = scales.constant
    whole = not (factors % 1).any() and (factors[:2] == 1).all() and 3 <= g.rank <= 5
    if not whole or not (centred or (transform, rounding) == ("asymmetric", "floor")):
        return None
    window = [int(factor) for factor in factors[2:]]
    return op.AveragePool(g, kernel_shape=window, strides=window) * float(factors.prod())


def _axes(node: Node, roi: Tensor | None, scales: Tensor | None) -> list[_Axis]:
    """The axes that may change."""
    x, y, listed = node.input, node.output, _listed_axes(node)
    crops = node.attr("coordinate_transformation_mode") == "tf_crop_and_resize"
    if not crops or (roi := _present(roi)) is None:
        roi = constant([0.0] * len(listed) + [1.0] * len(listed))
    if (sizes := _present(node.optional(3))) is not None:
        scales, changing = _scales_from_sizes(node, sizes)
    else:
        assert scales is not None
        known = None if wanted(node.optional(2)) else scales.constant
        changing = [known is None or known[i] != 1 for i in range(len(listed))]
    # onnxruntime copies its input whenever the shape stays the same.
    copies = (~op.Equal(op.Shape(x), op.Shape(y))).astype(np.int64).sum() < 1
    scales, roi = op.Where(copies, 1, scales), roi.astype(np.float32)
    return [
        _Axis(axis, x.size(axis), y.size(axis), scales[i], roi[i], roi[len(listed) + i])
        for i, axis in sorted(enumerate(listed), key=lambda pair: pair[1])
        if changing[i]
    ]


def _scales_from_sizes(node: Node, sizes: Tensor) -> tuple[Tensor, list[bool]]:
    """Each listed axis's scale, and whether it may be other than 1."""
    x, listed, known = node.input, _listed_axes(node), sizes.facts.known
    scales = _float(sizes) / _float(vector(*map(x.size, listed)))
    if (policy := node.attr("keep_aspect_ratio_policy")) == "stretch":
        return scales, [known is None or known[i] != x.shape[a] for i, a in enumerate(listed)]
    if min(node.attr("axes") or [0]) < 0:
        raise GradientError(
            "with `keep_aspect_ratio_policy`, onnxruntime does not resize negative `axes`",
            remedy="Count the axes from the front",
        )
    common = scales.min() if policy == "not_larger" else scales.max()
    return op.Expand(common, [len(listed)]), [True] * len(listed)


def _taps(node: Node, axis: _Axis) -> Taps:
    """What each output along an axis reads, as `[new_size, taps]`."""
    if node.attr("mode") == "nearest":
        return _nearest(node, axis)
    position = op.Where(op.Equal(axis.scale, 1), _steps(axis), _position(node, axis))
    last = _float(axis.size - 1)
    if node.attr("antialias"):
        # In this mode onnxruntime skips an axis that keeps its length, whatever its scale.
        skipped = op.Equal(as_tensor(axis.size), axis.new_size)
        sharpness = op.Where(skipped, 1, op.Min(axis.scale, 1))
        taps = _filtered(node, op.Where(skipped, _steps(axis), position), sharpness)
    elif node.attr("mode") == "cubic":
        taps = cubic_taps(position, node.attr("cubic_coeff_a"))
    else:
        taps = linear_taps(op.Clip(position, 0, last))
    taps = taps.inside(axis.size) if node.attr("exclude_outside") else taps.clamped(axis.size)
    indices, weights = taps.normalised()
    if node.attr("coordinate_transformation_mode") == "tf_crop_and_resize":
        weights = weights * indicator((position >= 0) & (position <= last), weights).unsqueeze(1)
    return Taps(indices, weights.astype(node.input.dtype))


def _nearest(node: Node, axis: _Axis) -> Taps:
    """Resize the positions themselves, so that every tie is rounded as in the forward pass."""
    positions, sizes = _float(arange(axis.size)), _present(node.optional(3))
    resized = partial(same_operator, node, axes=None, extrapolation_value=-1.0)
    if sizes is not None and node.attr("keep_aspect_ratio_policy") != "stretch":
        listed = _listed_axes(node)  # here every axis has a say in the scale
        others = [i for i, index in enumerate(listed) if index != axis.index]
        grid = op.Expand(positions.unsqueeze(*others), vector(*map(node.input.size, listed)))
        read = resized(grid, node.optional(1), None, sizes).max(others)
    else:
        roi = op.Concat([0.0], axis.start.unsqueeze(0), [1.0], axis.end.unsqueeze(0), axis=0)
        # The row is doubled, or onnxruntime would skip an axis that happens to keep its length.
        if sizes is not None:
            read = resized(positions.unsqueeze(0), roi, None, vector(2, axis.new_size))[0]
        else:
            read = resized(positions.unsqueeze(0), roi, _doubling_rows(node, axis))[0]
            read = op.Where(op.Equal(axis.scale, 1), _steps(axis), read)
    indices = read.astype(np.int64).reshape(axis.new_size, 1)
    return Taps(indices, indicator(indices >= 0, node.input)).clamped(axis.size)


def _doubling_rows(node: Node, axis: _Axis) -> Tensor:
    """The scales 2 and the axis's own. As a literal they show that the result's size is certain."""
    given, at = node.optional(2), _listed_axes(node).index(axis.index)
    assert given is not None
    if given.constant is None:
        return op.Concat([2.0], given[at : at + 1], axis=0)
    return constant([2.0, given.constant[at]], np.float32)


def _steps(axis: _Axis) -> Tensor:
    return _float(arange(axis.new_size))


def _position(node: Node, axis: _Axis) -> Tensor:
    """Where in the input each output lies."""
    steps, size, new_size = _steps(axis), _float(axis.size), _float(axis.new_size)
    centred, gaps = (steps + 0.5) / axis.scale - 0.5, op.Max(new_size - 1, 1)
    match node.attr("coordinate_transformation_mode"):
        case "asymmetric":
            return steps / axis.scale
        case "align_corners":
            return steps * (size - 1) / gaps
        case "pytorch_half_pixel":
            return centred * indicator(new_size > 1, centred)
        case "tf_half_pixel_for_nn":
            return (steps + 0.5) / axis.scale
        case "half_pixel_symmetric":
            return centred + size / 2 * (1 - new_size / (axis.scale * size))
        case "tf_crop_and_resize":
            steps = op.Where(new_size > 1, steps, 0.5)
            return axis.start * (size - 1) + steps * (axis.end - axis.start) * (size - 1) / gaps
    return centred


def _filtered(node: Node, position: Tensor, sharpness: Tensor) -> Taps:
    """Antialiasing widens the kernel by the factor that the axis shrinks by."""
    cubic = node.attr("mode") == "cubic"
    reach = op.Ceil((2 if cubic else 1) / sharpness)
    position = position.unsqueeze(1)
    nearby = op.Floor(position) + op.Range(1 - reach, reach + 1, 1)
    distance = abs(nearby - position) * sharpness
    if cubic:
        weights = cubic_kernel(op.Clip(distance, None, 2), node.attr("cubic_coeff_a"))
    else:
        weights = op.Relu(1 - distance)
    return Taps(nearby.astype(np.int64), weights)
