"""RNN, GRU and LSTM: turn each direction into a forward pass over zero-padded steps."""

from collections.abc import Callable
from functools import reduce
from operator import add

import numpy as np

from onnx_ops.autodiff import cells
from onnx_ops.autodiff.cell_activations import activations
from onnx_ops.autodiff.registry import Gradients, vjp
from onnx_ops.autodiff.walk import Cotangents
from onnx_ops.errors import GradientError
from onnx_ops.graph import Node, Tensor, arange, full, op, zeros_like

_CELLS: dict[str, Callable[[cells.Run], cells.RunGradients]] = {
    "RNN": cells.rnn,
    "GRU": cells.gru,
    "LSTM": cells.lstm,
}


@vjp(*_CELLS, all_outputs=True)
def recurrent(node: Node, cotangents: Cotangents) -> Gradients:
    if node.attr("layout"):
        raise GradientError("onnxruntime cannot run layout=1", remedy="Transpose to time-first")
    reversals = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    found = [
        _one_direction(node, cotangents, index, reverse)
        for index, reverse in enumerate(reversals[node.attr("direction")])
    ]

    def stacked(field: str) -> Tensor | None:
        parts = [getattr(gradients, field) for gradients in found]
        return None if parts[0] is None else op.Concat(*(x[None] for x in parts), axis=0)

    for_x = reduce(add, (gradients.x for gradients in found))
    return for_x, *map(stacked, ["w", "r", "bias"]), None, *map(stacked, ["h0", "c0", "peepholes"])


def _one_direction(
    node: Node, cotangents: Cotangents, index: int, reverse: bool
) -> cells.RunGradients:
    x, w, r = node.operands[:3]
    bias, lengths, h0, c0, peepholes = (node.optional(i) for i in range(3, 8))
    of_y, of_last_h, of_last_c = [*cotangents, None, None][:3]

    def mine(values: Tensor | None) -> Tensor | None:
        return None if values is None else values[index]

    def in_order(steps: Tensor) -> Tensor:
        if not reverse:
            return steps
        if lengths is None:
            return steps[::-1]
        return op.ReverseSequence(steps, lengths.astype(np.int64), time_axis=0, batch_axis=1)

    def of_direction(steps: Tensor) -> Tensor:
        return in_order(steps.squeeze(1) if steps.shape[1] == 1 else steps[:, index])

    h = of_direction(node.output)
    x = in_order(x)
    g = zeros_like(h) if of_y is None else of_direction(of_y)
    zero_state = full([x.size(1), r.size(2)], 0, x.dtype)
    time = arange(x.size(0))[:, None, None]
    count = x.size(0) if lengths is None else lengths.astype(np.int64)[:, None]
    if lengths is not None:
        # With no cotangent on the padding, which comes last, every gradient there is exactly 0.
        x, g = (op.Where(time < count, steps, 0) for steps in (x, g))
    last = op.Equal(time, count - 1).astype(x.dtype)
    run = cells.Run(
        node=node,
        activations=activations(node, index),
        x=x,
        w=w[index],
        r=r[index],
        bias=full([2 * r.size(1)], 0, x.dtype) if bias is None else bias[index],
        h=h,
        h0=zero_state if h0 is None else h0[index],
        c0=zero_state if c0 is None else c0[index],
        peepholes=mine(peepholes),
        of_h=g if of_last_h is None else g + last * of_last_h[index],
        of_c=None if of_last_c is None else last * of_last_c[index],
    )
    gradients = _CELLS[node.op_type](run)
    return gradients._replace(x=in_order(gradients.x))
