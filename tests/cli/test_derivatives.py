"""`grad` with --jvp, --jacobian and --per-sample."""

import onnx
import pytest

import onnx_ops
from tests.derivatives.small import mlp


@pytest.mark.parametrize(
    ("options", "expected", "said"),
    [
        ("--jvp", onnx_ops.jvp, "y_tangent. Inputs: x, x_tangent"),
        ("--jacobian", onnx_ops.jacobian, "x_jacobian of y, in reverse mode"),
        (
            "--jacobian --per-sample --mode forward --wrt b1",
            lambda m: onnx_ops.jacobian(m, wrt="b1", per_sample=True, mode="forward"),
            "b1_jacobian of y for each sample, in forward mode",
        ),
        (
            "--per-sample --loss mse",
            lambda m: onnx_ops.gradient(m, loss="mse", per_sample=True),
            "3 gradients of loss_per_sample for each sample",
        ),
    ],
)
def test_it_writes_what_the_function_returns(cli, options, expected, said):
    onnx_ops.save(mlp(), "mlp.onnx")
    outcome = cli("grad", "mlp.onnx", *options.split(), "-o", "out.onnx")
    assert outcome.status == 0 and said in outcome.out
    assert onnx.load("out.onnx").graph == expected("mlp.onnx").graph


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--jvp --jacobian", "exclude each other"),
        ("--jvp --per-sample", "no use with --jvp"),
        ("--jacobian --loss mse", "no use with --jacobian"),
        ("--mode forward", "no use without --jacobian"),
        ("--batch-axis 0", "no use without --per-sample"),
        ("--jacobian --mode sideways", "there is no mode 'sideways'"),
        ("--jacobian --max-elements 2", "elements"),
    ],
)
def test_options_that_do_not_fit_are_refused(cli, tmp_path, options, message):
    outcome = cli("grad", "model.onnx", *options.split(), "-o", "out.onnx")
    assert outcome.status == 2 and message in outcome.err
    assert not (tmp_path / "out.onnx").exists()
