"""The geometry that convolutions and pools share, and the transpose of a sliding window."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnx_ops.graph import Node, Size, Tensor, op, vector


def at_least_zero(size: Size) -> Size:
    return max(size, 0) if isinstance(size, int) else op.Max(size, 0)


def static(sizes: Sequence[Size]) -> list[int] | None:
    known = [size for size in sizes if isinstance(size, int)]
    return known if len(known) == len(sizes) else None


@dataclass(frozen=True)
class Window:
    """Along each spatial axis, window `o` reads `o * stride + tap * dilation - before`."""

    kernel: list[Size]
    strides: list[int]
    dilations: list[int]
    before: list[Size]
    after: list[Size]
    groups: int = 1

    @staticmethod
    def declared(node: Node, weight: Tensor | None = None) -> Window:
        """The window by the node's attributes, before any automatic padding."""
        kernel = node.attr("kernel_shape") or (weight.sizes()[2:] if weight is not None else [])
        rank = len(kernel)
        explicit = node.attr("auto_pad") == "NOTSET" and node.attr("pads")
        pads: list[Size] = list(explicit or [0] * 2 * rank)
        strides, dilations = (node.attr(name) or [1] * rank for name in ("strides", "dilations"))
        return Window(kernel, strides, dilations, pads[:rank], pads[rank:], node.attr("group", 1))

    @staticmethod
    def of(node: Node, weight: Tensor | None = None) -> Window:
        """The window of a Conv."""
        window, mode = Window.declared(node, weight), node.attr("auto_pad")
        if not mode.startswith("SAME"):
            return window
        return window.padded_to_keep_size(node.input, window.spans, mode, ignored_gap=1)

    def padded_to_keep_size(
        self, x: Tensor, spans: Sequence[Size], mode: str, ignored_gap: int = 0
    ) -> Window:
        """With the padding that `mode`, SAME_UPPER or SAME_LOWER, gives windows of these spans.

        Where the windows leave a gap at the end of `x`, onnxruntime moves them up by half of what
        exceeds `ignored_gap`, so `before` is negative.
        """
        needed = [
            span - 1 - (0 if stride == 1 else (x.size(2 + axis) - 1) % stride)
            for axis, (span, stride) in enumerate(zip(spans, self.strides, strict=True))
        ]
        is_upper = mode == "SAME_UPPER"
        window = self.with_total_padding([at_least_zero(n) for n in needed], more_after=is_upper)
        before = [
            size - at_least_zero(-total - ignored_gap - int(not is_upper)) // 2 if gaps else size
            for size, total, gaps in zip(window.before, needed, self.may_start_late, strict=True)
        ]
        return window.with_padding(before, window.after)

    def with_total_padding(self, totals: Sequence[Size], more_after: bool) -> Window:
        less = [total // 2 for total in totals]
        more = [total - half for total, half in zip(totals, less, strict=True)]
        return self.with_padding(*((less, more) if more_after else (more, less)))

    def with_padding(self, before: list[Size], after: list[Size]) -> Window:
        return Window(self.kernel, self.strides, self.dilations, before, after, self.groups)

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def spans(self) -> list[Size]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def may_start_late(self) -> list[bool]:
        """For each axis, whether the stride is so long that SAME can make `before` negative."""
        taps = (size if isinstance(size, int) else 1 for size in self.kernel)
        return [stride > size + 1 for stride, size in zip(self.strides, taps, strict=True)]

    @property
    def pads(self) -> list[int] | None:
        """ONNX's attribute, if the padding is static."""
        return static([*self.before, *self.after])

    @property
    def native_attrs(self) -> dict[str, Any] | None:
        """What a native kernel reads, if there is one: for one or two axes, and fixed padding."""
        kernel, pads = static(self.kernel), self.pads
        if kernel is None or pads is None or min(pads, default=0) < 0 or self.rank not in (1, 2):
            return None
        steps = {"strides": self.strides, "dilations": self.dilations}
        return {"kernel_shape": kernel, "pads": pads, **steps}

    def is_depthwise(self, weight: Tensor) -> bool:
        """Whether each of several channels has one filter, which reads it alone."""
        return self.groups > 1 and weight.shape[:2] == (self.groups, 1)


def spatial_sizes(like: Tensor, sizes: Tensor) -> list[Size]:
    """Those of `like`, inside a function that gets them as the vector `sizes`."""
    return [dim if isinstance(dim, int) else sizes[i] for i, dim in enumerate(like.shape[2:])]


def pad(x: Tensor, before: Sequence[Size], after: Sequence[Size], first_axis: int = 2) -> Tensor:
    """Add zeros around consecutive axes."""
    if all(size == 0 for size in (*before, *after)):
        return x
    lead, trail = [0] * first_axis, [0] * (x.rank - first_axis - len(before))
    return op.Pad(x, vector(*lead, *before, *trail, *lead, *after, *trail))


def crop(x: Tensor, starts: Sequence[Size], sizes: Sequence[Size]) -> Tensor:
    """Cut `sizes` elements out of the spatial axes."""
    if all(start == 0 for start in starts) and list(x.shape[2:]) == list(sizes):
        return x
    cuts = (slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
    return x[:, :, *cuts]


def convolve(x: Tensor, weight: Tensor, window: Window) -> Tensor:
    if window.pads is None or min(window.pads) < 0:
        x = pad(x, window.before, window.after)
        window = window.with_padding([0] * window.rank, [0] * window.rank)
    return op.Conv(
        x,
        weight,
        pads=window.pads,
        strides=window.strides,
        dilations=window.dilations,
        group=window.groups,
    )


def spread(g: Tensor, weight: Tensor, window: Window, sizes: Sequence[Size]) -> Tensor:
    """The transpose of `convolve`, onto an input with these spatial `sizes`."""
    # The rows after the last window were never read; the output padding gives them zeros.
    whole = op.ConvTranspose(
        g,
        weight,
        strides=window.strides,
        dilations=window.dilations,
        group=window.groups,
        output_padding=[stride - 1 for stride in window.strides],
    )
    pairs = zip(window.before, window.may_start_late, strict=True)
    skipped = [at_least_zero(-size) if late else 0 for size, late in pairs]
    starts = [
        a + b if isinstance(b, Tensor) or b else a
        for a, b in zip(window.before, skipped, strict=True)
    ]
    return crop(pad(whole, skipped, [0] * window.rank), starts, sizes)
