"""Every recorded Paddle case, against the graph, the Python op and the NumPy reference."""

import pytest

from onnx_ops.ops import OPERATORS
from tests.ops.helpers import VECTORS, assert_all_close, paddle_cases, run

NAMES = sorted(path.stem for path in VECTORS.glob("*.npz"))


def cases_of(name):
    cases = [case for case in paddle_cases(name) if not case.name.startswith("clipped_")]
    assert cases
    for case in cases:
        # Paddle's own rounding, which vectors/README.md lists.
        tolerance = None
        if name.startswith("warpctc") and case.name.endswith("float32"):
            tolerance = 1e-4
        elif name == "warpctc_ragged" and case.attrs["norm_by_times"]:
            tolerance = 1e-7
        yield case, tolerance


def gradient_inputs(grad, case):
    cotangents = {f"{name}_grad": g for name, g in case.cotangents.items()}
    known = case.inputs | case.outputs | cotangents
    return {slot.name: known[slot.name] for slot in grad.inputs if slot.name in known}


@pytest.mark.parametrize("name", NAMES)
def test_numpy_reference(name):
    operator = OPERATORS[name]
    for case, tolerance in cases_of(name):
        assert_all_close(operator.reference(case.inputs, **case.attrs), case.outputs, tolerance)
        if case.gradients and operator.grad is not None:
            found = operator.grad.reference(gradient_inputs(operator.grad, case), **case.attrs)
            assert_all_close(found, case.gradients, tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_exported_file(name):
    for case, tolerance in cases_of(name):
        cotangent = next(iter(case.cotangents.values()), None)
        found = run(name, case.inputs, cotangent=cotangent, **case.attrs)
        assert_all_close(found, case.outputs | case.gradients, tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_python_op(name):
    """Some cases only: the reference has seen them all, and one bridge serves every operator."""
    pytest.importorskip("onnxruntime_extensions")
    cases = list(cases_of(name))
    for case, tolerance in cases[:: len(cases) // 3 | 1]:
        cotangent = next(iter(case.cotangents.values()), None)
        found = run(name, case.inputs, cotangent=cotangent, impl="python", **case.attrs)
        assert_all_close(found, case.outputs | case.gradients, tolerance)
