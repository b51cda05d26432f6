"""Find results that do not fit float16. onnxruntime's CPU hides them: it computes in float32."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_ops.graph.files.checks import label
from onnx_ops.graph.files.precision import has_type
from onnx_ops.validation.checks.differences import floats_in
from onnx_ops.validation.checks.finite import is_finite
from onnx_ops.validation.model_under_test import Case, ModelUnderTest
from onnx_ops.validation.process.sandbox import RunError
from onnx_ops.validation.reference import NoReference
from onnx_ops.validation.reference.kernels import widen
from onnx_ops.validation.reference.steps import Step, Values
from onnx_ops.validation.report import Check

_LARGEST = float(np.finfo(np.float16).max)


def check_overflow(tested: ModelUnderTest, case: Case) -> Iterator[Check]:
    """With every tensor an output, onnxruntime has to round each one to its declared type."""
    if not has_type(tested.model, [ir.DataType.FLOAT16]):
        return
    try:
        trace = tested.trace(case.feeds)
    except RunError as error:
        yield Check("float16", "skipped", f"its nodes cannot be traced: {error}")
        return
    evaluator = tested.evaluator
    values = evaluator.start({}, {})
    evaluator.advance([s for s in evaluator.steps if s.node.op_type == "Constant"], values, {})
    values.update({evaluator.value(name): x for name, x in trace.items()})
    for step in evaluator.needed(tested.model.graph.outputs):
        for value in step.outputs:
            if (result := _overflowed(tested, step, value, values)) is None:
                continue
            if result > 0 or not any(_is_mask(values.get(x)) for x in step.reads):
                size = f"{result:.3g}" if np.isfinite(result) else "a number"
                message = (
                    f"{label(step.node)} makes {size}, which is beyond float16's {_LARGEST:.0f}. "
                    "It overflows where arithmetic is really in float16, as on a GPU. "
                    "Keep this part in float32"
                )
                yield Check("float16", "warning", message, label(step.node), value.name)
                return
    yield Check("float16", "passed", "no result overflows float16")


def _is_mask(value: Any) -> bool:
    """Whether it holds one number of float16's lowest or less. A softmax takes -inf alike."""
    return any(np.unique(x[x <= -0.99 * _LARGEST]).size == 1 for x in floats_in(value))


def _overflowed(tested: ModelUnderTest, step: Step, value: ir.Value, values: Values) -> Any:
    """The largest true number in `value` that became infinite only for want of range."""
    result = values.get(value)
    if not any(x.dtype == np.float16 for x in floats_in(result)) or is_finite(result):
        return None
    exact = {x: widen(values[x]) for x in step.reads if x in values}
    try:
        tested.evaluator.advance([step], exact, {})
        true = np.concatenate([x.ravel() for x in floats_in(exact[value])])
        true = true[np.isfinite(true) & (np.abs(true) > _LARGEST)]
    except (NoReference, KeyError):
        true = np.concatenate([x[np.isinf(x)] for x in floats_in(result)])
        true = true[: true.size * all(is_finite(values.get(x)) for x in step.reads)]
    return None if not true.size else true.max() if true.max() > 0 else true.min()
