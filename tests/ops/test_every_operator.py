"""What must hold for each built-in operator, driven by its record alone."""

from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_ops import export_op
from onnx_ops.autodiff.gradient import gradient_model
from onnx_ops.graph.reading.importer import import_model
from onnx_ops.ops import OPERATORS
from onnx_ops.ops.framework.export import sample_inputs
from tests.ops.helpers import (
    assert_all_close,
    central_difference,
    open_session,
    run,
    run_model,
    run_session,
)

BUILT_IN = {n: x for n, x in OPERATORS.items() if x.is_built_in}
FORWARD = [name for name, x in BUILT_IN.items() if x.forward is None]
DIFFERENTIABLE = [name for name in FORWARD if BUILT_IN[name].differentiable]
VARIANTS = [(name, impl) for name, x in BUILT_IN.items() for impl in x.impls]


@cache
def exported(name, impl):
    if impl == "python":
        pytest.importorskip("onnxruntime_extensions")
    return export_op(name, impl=impl)


@pytest.mark.parametrize(("name", "impl"), VARIANTS)
def test_file_is_valid_and_agrees_with_numpy_at_several_sizes(name, impl):
    model = exported(name, impl)
    onnx.checker.check_model(model, full_check=True)
    assert [(node.domain, node.op_type) for node in model.graph.node] == [("onnx_ops", name)]
    dims = [dim for x in model.graph.input for dim in x.type.tensor_type.shape.dim]
    assert not any(dim.HasField("dim_value") for dim in dims)
    session = open_session(model)
    for seed in range(4):
        inputs = sample_inputs(ir.from_proto(model), seed)
        assert_all_close(run_session(session, inputs), BUILT_IN[name].reference(inputs))


@pytest.mark.parametrize("name", [n for n, x in BUILT_IN.items() if x.dtypes and x.body])
def test_other_types_without_optional_inputs(name):
    operator = BUILT_IN[name]
    optional = [slot.name for slot in operator.inputs if slot.optional]
    for dtype in operator.dtypes[1:]:
        inputs = operator.sample(1, dtype, without=optional)
        assert_all_close(run(name, inputs), operator.reference(inputs))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradient_matches_central_differences(name):
    operator, rng = BUILT_IN[name], np.random.default_rng(0)
    main = operator.outputs[0].name
    for seed in range(3):
        inputs = operator.sample(seed, np.float64)
        cotangent = rng.standard_normal(operator.reference(inputs)[main].shape)
        found = run(name, inputs, cotangent=cotangent)

        def projected(arrays, cotangent=cotangent):
            return np.sum(operator.reference(arrays)[main] * cotangent)

        for slot in operator.values:
            direction = rng.standard_normal(inputs[slot.name].shape)
            expected = central_difference(projected, inputs, slot.name, direction)
            actual = np.sum(found[f"{slot.name}_grad"] * direction)
            assert actual == pytest.approx(expected, rel=1e-6, abs=1e-7), slot.name


@pytest.mark.parametrize(("name", "impl"), [x for x in VARIANTS if x[0] in DIFFERENTIABLE])
def test_a_saved_file_differentiates(name, impl):
    operator = BUILT_IN[name]
    source, main = import_model(exported(name, impl)), operator.outputs[0].name
    wrt = {slot.name: source.tensors[slot.name] for slot in operator.values}
    model = ir.to_proto(gradient_model(source.inputs, source.outputs, [main], wrt))
    inputs = operator.sample(5)
    outputs = operator.reference(inputs)
    cotangent = np.random.default_rng(0).standard_normal(outputs[main].shape, np.float32)
    known = inputs | outputs | {f"{main}_grad": cotangent}
    if operator.grad is None:
        expected = run(name, inputs, cotangent=cotangent)
    else:
        expected = operator.grad.reference({x.name: known[x.name] for x in operator.grad.inputs})
    assert_all_close(run_model(model, inputs | {f"{main}_grad": cotangent}), outputs | expected)


@pytest.mark.parametrize("name", BUILT_IN)
def test_is_documented_and_public(name):
    import onnx_ops.ops

    assert BUILT_IN[name].doc
    assert getattr(onnx_ops.ops, name) is BUILT_IN[name]
