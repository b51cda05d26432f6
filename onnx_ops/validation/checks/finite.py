"""Find where a NaN or an infinity in the outputs comes from."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_ops.graph.files.checks import label
from onnx_ops.validation.checks.differences import floats_in
from onnx_ops.validation.model_under_test import Case, ModelUnderTest
from onnx_ops.validation.reference.steps import Step
from onnx_ops.validation.report import Check


def is_finite(value: Any) -> bool:
    return all(np.isfinite(array).all() for array in floats_in(value))


def _has_no_nan(value: Any) -> bool:
    return not any(np.isnan(array).any() for array in floats_in(value))


def check_finite(tested: ModelUnderTest, case: Case) -> Check:
    spoilt = [name for name, value in case.outputs.items() if not is_finite(value)]
    spoilt = [name for name in spoilt if name not in tested.unspecified]
    if not spoilt:
        return Check("finite", "passed", "no output holds NaN or infinity")
    name = min(spoilt, key=lambda name: _has_no_nan(case.outputs[name]))
    has_nan = not _has_no_nan(case.outputs[name])
    symptom = f"the output {name!r} holds {'NaN' if has_nan else 'infinity'}"
    evaluator = tested.evaluator
    values = evaluator.start({}, {})
    evaluator.advance([s for s in evaluator.steps if s.node.op_type == "Constant"], values, {})
    values.update({evaluator.value(k): x for k, x in tested.trace(case.feeds).items()})

    # Only values that reach the output count: a mask's -inf often ends harmlessly in a softmax.
    tainted, steps = {evaluator.value(name)}, list[Step]()
    for step in reversed(evaluator.steps):
        if step.node.op_type != "Constant" and not tainted.isdisjoint(step.outputs):
            steps.insert(0, step)
            tainted.update(x for x in step.reads if not is_finite(values.get(x)))
    tests: list[Callable[[Any], bool]] = [is_finite, _has_no_nan]
    for is_clean in tests:
        for step in steps:
            made = [x for x in step.outputs if x in tainted and not is_clean(values.get(x))]
            if made and all(is_clean(values.get(x)) for x in step.reads):
                what = "infinity" if _has_no_nan(values[made[0]]) else "NaN"
                message = f"{label(step.node)} is the first node that makes {what}, and {symptom}"
                return Check("finite", "failed", message, label(step.node), made[0].name)
    sources = [x for x in values if x in tainted and not is_finite(values[x])]
    if not sources:
        return Check("finite", "failed", f"{symptom}, but only with onnxruntime's optimiser on")
    source = next((x for x in sources if not _has_no_nan(values[x])), sources[0])
    message = f"{symptom}, which comes from the tensor {source.name!r}"
    return Check("finite", "failed" if has_nan else "warning", message, tensor=source.name)
