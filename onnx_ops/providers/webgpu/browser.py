"""A model without float64, which the WebGPU bundle of onnxruntime-web was built without."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_ops.errors import InputError
from onnx_ops.graph.builder import op
from onnx_ops.graph.files.precision import widen
from onnx_ops.graph.nodes import Node, Tensor
from onnx_ops.graph.reading.importer import OWN_DOMAIN
from onnx_ops.graph.scopes import has_float64, setting
from onnx_ops.ops import OPERATORS
from onnx_ops.providers.webgpu.adaptation import adapted

_DOUBLE = (ir.DataType.DOUBLE,)
_CTC = ("warpctc", "warpctc_ragged")


def for_browser(model: ir.Model) -> ir.Model:
    """`model` adapted to WebGPU, with float32 wherever it computed in float64."""
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.dtype in _DOUBLE:
            raise InputError(
                f"{value.name!r} is float64, which WebGPU does not have",
                remedy="Use float32, or leave out `--provider webgpu`",
            )
    with setting(has_float64, False):
        result = adapted(model, _fit_for_float32)
    return widen(result, _DOUBLE)


def _fit_for_float32(node: Node) -> Sequence[Tensor] | None:
    """Other nodes for those that would not bear the loss of range or of precision."""
    if node.domain == OWN_DOMAIN and node.op_type in _CTC:
        operator = OPERATORS[node.op_type]
        inputs = dict(zip((slot.name for slot in operator.inputs), node.inputs, strict=True))
        return list(operator.apply(inputs, node.attrs).values())[: len(node.outputs)]
    if (node.domain, node.op_type) == ("", "Sub") and node.output.facts.dtype == np.float64:
        return _one_less_power(*node.operands)
    return None


def _one_less_power(one: Tensor, power: Tensor) -> list[Tensor] | None:
    """`1 - beta ** step`, as in Adam. In float32, `1 - 0.99999` has only three right digits."""
    if power.node is None or power.node.op_type != "Pow" or _scalar(one) != 1:
        return None
    beta, step = _scalar(power.node.input), power.node.operands[1]
    if beta is None or not 0 < beta < 1 or step.dtype != np.float64:
        return None
    x = step * -math.log(beta)
    series = x * (1 - x / 2 * (1 - x / 3 * (1 - x / 4 * (1 - x / 5))))
    return [op.Where(abs(x) < 0.1, series, 1 - op.Exp(-x))]


def _scalar(x: Tensor) -> float | None:
    return None if x.constant is None or x.constant.ndim else float(x.constant)
