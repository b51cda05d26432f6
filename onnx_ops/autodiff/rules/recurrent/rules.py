"""RNN, GRU and LSTM: each direction becomes a forward scan over zero-padded steps."""

import numpy as np

from onnx_ops.autodiff.registry import lowering
from onnx_ops.autodiff.rules.recurrent import cells
from onnx_ops.autodiff.rules.recurrent.activations import activations
from onnx_ops.errors import GradientError
from onnx_ops.graph import Node, Tensor, arange, full, op
from onnx_ops.graph.helpers import reversed_sequences

_CELLS = {"RNN": cells.rnn, "GRU": cells.gru, "LSTM": cells.lstm}
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@lowering(*_CELLS)
def recurrent(node: Node) -> list[Tensor]:
    if node.attr("layout"):
        raise GradientError("onnxruntime cannot run layout=1", remedy="Transpose to time-first")
    reversals = _REVERSALS[node.attr("direction")]
    steps, *finals = zip(*(_direction(node, *pair) for pair in enumerate(reversals)), strict=True)
    return [_stack(steps, 1), *(_stack(states, 0) for states in finals)]


def _stack(parts: tuple[Tensor, ...], axis: int) -> Tensor:
    widened = [part.unsqueeze(axis) for part in parts]
    return widened[0] if len(parts) == 1 else op.Concat(*widened, axis=axis)


def _direction(node: Node, index: int, reverse: bool) -> list[Tensor]:
    """This direction's outputs at every step, and then its last states."""
    x, lengths = node.input, node.optional(4)
    w, r, bias, h0, c0, peepholes = (
        _of_direction(node.optional(position), index) for position in (1, 2, 3, 5, 6, 7)
    )
    assert w is not None and r is not None
    lengths = None if lengths is None else lengths.astype(np.int64)

    def in_order(steps: Tensor) -> Tensor:
        if not reverse:
            return steps
        if lengths is None:
            return steps[::-1]
        return reversed_sequences(steps, lengths, time_axis=0, batch_axis=1)

    def without_padding(steps: Tensor) -> Tensor:
        if lengths is None:
            return steps
        return op.Where(arange(x.size(0))[:, None, None] < lengths[:, None], steps, 0)

    def last(steps: Tensor) -> Tensor:
        if lengths is None:
            return steps[-1]
        rows = op.Max(lengths - 1, 0) * x.size(1) + arange(x.size(1))
        # onnxruntime gives an empty sequence zeros, not its initial state.
        return op.Where(lengths[:, None] > 0, op.Flatten(steps, axis=2)[rows], 0)

    zero_state = full([x.size(1), r.size(1)], 0, x.dtype)
    layer = cells.Layer(
        node=node,
        activations=activations(node, index),
        x=in_order(without_padding(x)),
        w=w,
        r=r,
        bias=full([2 * r.size(0)], 0, x.dtype) if bias is None else bias,
        h0=zero_state if h0 is None else h0,
        c0=zero_state if c0 is None else c0,
        peepholes=peepholes,
    )
    states = _CELLS[node.op_type](layer)
    return [in_order(without_padding(states[0])), *map(last, states)]


def _of_direction(values: Tensor | None, index: int) -> Tensor | None:
    if values is None:
        return None
    return (values if values.shape[0] == 1 else values[index : index + 1]).squeeze(0)
