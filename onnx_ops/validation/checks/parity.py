"""Hold onnxruntime's outputs against a reference, and find the node at which they part.

Rounding builds up along a graph, and one value that crosses a kink changes all that follows.
So when outputs differ, each node is checked alone, on the inputs that onnxruntime gave it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from onnx_ops.graph.files.checks import label
from onnx_ops.native.loader import library_for
from onnx_ops.validation.checks.differences import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Precision,
    describe_difference,
    distance,
    floats_in,
    magnitude,
    precision_of,
    relative_distance,
)
from onnx_ops.validation.checks.differentiated import DifferentiatedFunction
from onnx_ops.validation.model_under_test import Arrays, Case, ModelUnderTest
from onnx_ops.validation.process.sandbox import RunError
from onnx_ops.validation.process.worker import NATIVE
from onnx_ops.validation.reference import Evaluator, NoReference
from onnx_ops.validation.reference.kernels import widen
from onnx_ops.validation.reference.rounding import Unrounded, rounds_inside
from onnx_ops.validation.reference.steps import Step, Values
from onnx_ops.validation.report import Check, listing

# An error counts only if it is this many times what a rounding of the inputs can cause.
_MARGIN = 30
# Optimised outputs may be this far off, as another order of summing can cross a kink.
_OPTIMISER_TOLERANCE = 0.05


def check_numpy(tested: ModelUnderTest, case: Case, reference: Arrays | None) -> Check:
    """`reference` is `None` if NumPy cannot evaluate the whole model."""
    return _compare(tested, case, reference, Check("numpy", "passed", "NumPy in float64"), "cpu")


def check_cuda(tested: ModelUnderTest, case: Case, provider: str) -> Check:
    """`case` holds the CPU's outputs."""
    on_device = replace(case, outputs=tested.run(case.feeds, provider))
    about = Check("webgpu" if provider == "webgpu" else "cuda", "passed", "the CPU")
    return _compare(tested, on_device, case.outputs, about, provider)


def check_native(tested: ModelUnderTest, case: Case) -> Iterator[Check]:
    """`case` holds the plain graph's outputs. There is no check where no kernel would run."""
    if library_for(tested.model) is not None:
        with_kernels = replace(case, outputs=tested.run(case.feeds, NATIVE))
        about = Check("native", "passed", "the plain graph's")
        yield _compare(tested, with_kernels, case.outputs, about, NATIVE)


def check_expected(case: Case) -> Check:
    for name, expected in case.expected.items():
        actual = case.outputs[name]
        if distance(actual, expected) > precision_of(actual).one_node * magnitude(expected) + 1e-7:
            message = f"{name!r} is not as expected: {describe_difference(actual, expected)}"
            return Check("expected", "failed", message, tensor=name)
    return Check("expected", "passed", "the outputs match the stored ones")


def check_same_function(
    evaluator: Evaluator, case: Case, function: DifferentiatedFunction
) -> Iterator[Check]:
    """A gradient graph restates its model in a newer opset, and must still compute the same."""
    inputs = [value.name for value in evaluator.model.graph.inputs]
    feeds = {name: array for name, array in case.feeds.items() if name in inputs}
    if any(step.is_random for step in evaluator.steps):
        return

    def apart(names: Iterable[str]) -> list[str]:
        return [k for k in names if relative_distance(derived[k], expected[k]) > FLOAT32.one_node]

    expected, derived = evaluator.run(feeds), function.outputs
    if (names := apart(expected)) and evaluator.rounds:  # one flipped level changes all after it
        expected = evaluator.run(feeds, names, rounding=Unrounded())
        derived = function.evaluator.run(case.feeds, names, rounding=Unrounded())
    for name in apart(names):
        difference = describe_difference(derived[name], expected[name])
        message = f"the gradient graph computes another {name!r}: {difference}"
        yield Check("gradients", "failed", message, tensor=name)


def _compare(
    tested: ModelUnderTest,
    case: Case,
    reference: Arrays | None,
    about: Check,
    provider: str,
    at_best: Precision = FLOAT64,
) -> Check:
    judged = {k: x for k, x in (reference or {}).items() if k not in tested.unspecified}
    errors = {k: relative_distance(case.outputs[k], x) for k, x in judged.items()}
    apart = [k for k in errors if errors[k] > precision_of(case.outputs[k], at_best).close]
    if reference is not None and not apart:
        message = f"the outputs match {about.message} to {max(errors.values(), default=0):.0e}"
        return replace(about, message=message)
    try:
        trace = tested.trace(case.feeds, provider)
    except RunError as error:
        if reference is None or not apart:
            return replace(about, status="skipped", message=f"its nodes cannot be traced: {error}")
        message = f"{apart[0]!r} differs from {about.message}, and tracing failed: {error}"
        return replace(about, status="failed", message=message, tensor=apart[0])
    findings = list(_node_by_node(tested, trace, at_best))
    if findings and findings[-1].status == "failed":
        return replace(findings[-1], name=about.name)
    if findings or reference is None:
        reasons = listing([finding.message for finding in findings], 3)
        others = "Every other node matches" if findings else "Each node alone matches NumPy"
        message = f"{reasons or 'NumPy could not evaluate the whole model'}. {others}"
        return Check(about.name, "skipped", message, findings[0].node if findings else None)
    if (name := _changed_by_optimiser(tested, case, trace, reference, apart, at_best)) is not None:
        difference = describe_difference(case.outputs[name], trace[name])
        message = f"onnxruntime's graph optimiser changes {name!r}: {difference}"
        return replace(about, status="failed", message=message, tensor=name)
    count = f"{len(apart)} of {len(errors)} outputs differ from {about.message}"
    return replace(about, message=f"each node matches NumPy; {count} only by rounding")


def _node_by_node(tested: ModelUnderTest, trace: Arrays, at_best: Precision) -> Iterator[Check]:
    """The nodes that could not be compared, and last the first one that diverges, if any does."""
    evaluator = tested.evaluator
    known = evaluator.start({}, {})
    known.update({evaluator.value(name): array for name, array in trace.items()})
    for step in evaluator.needed(tested.model.graph.outputs):
        try:
            if step.node.op_type == "Constant":
                evaluator.advance([step], known, {})
            elif (fault := _divergence(tested, step, known, at_best)) is not None:
                if step.is_random:
                    raise NoReference("it draws random numbers", node=label(step.node))
                yield fault
                return
        except NoReference as error:
            yield Check("", "skipped", str(error), label(step.node))


def _divergence(
    tested: ModelUnderTest, step: Step, known: Values, at_best: Precision
) -> Check | None:
    inputs = {value: known[value] for value in step.reads if value in known}
    outputs = [x for x in step.outputs if x.name and x.name not in tested.unspecified]

    def evaluate(given: Values) -> Values:
        tested.evaluator.advance([step], given, {})
        if missing := [value.name for value in outputs if value not in given]:
            raise NoReference(f"NumPy does not compute {missing[0]!r}", node=label(step.node))
        return given

    expected = evaluate({value: widen(array) for value, array in inputs.items()})
    at_best = FLOAT16 if rounds_inside(step.node) else at_best
    precision = precision_of([*inputs.values(), *(known[value] for value in outputs)], at_best)
    for value in outputs:
        actual, gap = known[value], distance(known[value], expected[value])
        allowed = precision.one_node * magnitude(expected[value])
        # A value half way between two levels may go to either.
        if gap <= allowed or (
            gap <= 1 and tested.evaluator.quantises(step) and not floats_in(actual)
        ):
            continue
        # A saturated activation is exact only in absolute terms, and a sum can cancel to nothing.
        allowed += _MARGIN * precision.epsilon * min(1, magnitude(list(inputs.values()))) + 1e-37
        shaken = evaluate({k: widen(_shaken(x, precision)) for k, x in inputs.items()})
        noise = distance(shaken[value], expected[value])
        allowed += _MARGIN * noise if np.isfinite(noise) else 0
        if gap > allowed and distance(actual, evaluate(dict(inputs))[value]) > allowed:
            difference = describe_difference(actual, expected[value])
            message = f"{label(step.node)} is the first node that diverges from NumPy: {difference}"
            return Check("", "failed", message, label(step.node), value.name)
    return None


def _shaken(value: Any, precision: Precision) -> Any:
    """Floats moved by a few units in their last place."""
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return value
    factors = 1 + 2 * precision.epsilon * np.random.default_rng(0).standard_normal(value.shape)
    return np.asarray(value * factors, value.dtype)


def _changed_by_optimiser(
    tested: ModelUnderTest,
    case: Case,
    trace: Arrays,
    reference: Arrays,
    apart: list[str],
    at_best: Precision,
) -> str | None:
    """Every node is right, but users run the optimised graph, which has other nodes."""

    def is_far(name: str, plain: Arrays) -> bool:
        rounding = _MARGIN * distance(plain[name], reference[name])
        allowed = _OPTIMISER_TOLERANCE * magnitude(trace[name]) + rounding
        return distance(case.outputs[name], trace[name]) > allowed

    if not (far := [name for name in apart if name in trace and is_far(name, trace)]):
        return None
    at_best = FLOAT16 if tested.rounds else at_best  # enough to flip some levels
    feeds = {k: _shaken(x, precision_of(x, at_best)) for k, x in case.feeds.items()}
    shaken = tested.trace(feeds)
    return next((name for name in far if is_far(name, shaken)), None)
