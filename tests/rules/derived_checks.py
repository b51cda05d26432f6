"""Hold what is derived from a row's rule against its gradient, which finite differences check."""

import warnings

import numpy as np

import onnx_ops
from onnx_ops.autodiff.transforms.record import DerivativeRecord
from onnx_ops.graph.schemas import FUSED_DOMAIN
from tests.rules.checks import float_outputs
from tests.rules.differences import cotangent_for, runner


class Pullback:
    """The gradients of a row's first float output `of`, whose value is `y`, for any cotangent."""

    def __init__(self, row):
        self.feeds = row.feeds()
        self.of, self.y = next(iter(float_outputs(runner(row.model())(self.feeds)).items()))
        self._run, self._wrt = runner(onnx_ops.gradient(row.model(), self.of, row.wrt)), row.wrt

    def __call__(self, cotangent):
        results = self._run(self.feeds | {f"{self.of}_grad": cotangent})
        return {name: results[f"{name}_grad"] for name in self._wrt}


def _assert_close(found, expected, name):
    assert found.shape == expected.shape, name
    slack = 1e-4 * max(np.abs(expected).max(initial=0), 1e-2)
    np.testing.assert_allclose(found, expected, rtol=0, atol=slack, err_msg=name)


def check_jvp(row, pull):
    """<c, J v> is <J^T c, v>, for each operand alone and for all together."""
    rng, cotangent = np.random.default_rng(3), cotangent_for(pull.y)
    gradients = pull(cotangent)
    model = onnx_ops.jvp(row.model(row.dynamic), pull.of, row.wrt)
    assert FUSED_DOMAIN not in {function.domain for function in model.functions}
    run = runner(model)
    for moved in [*([name] for name in row.wrt), row.wrt]:
        tangents = {
            name: np.asarray(rng.standard_normal(g.shape) * (name in moved), g.dtype)
            for name, g in gradients.items()
        }
        feeds = pull.feeds | {f"{name}_tangent": v for name, v in tangents.items()}
        change = run(feeds)[f"{pull.of}_tangent"]
        assert change.shape == pull.y.shape
        terms = np.concatenate([np.ravel(gradients[name] * v) for name, v in tangents.items()])
        found = (np.where(cotangent == 0, 0, change) * cotangent).sum(dtype=np.float64)
        assert abs(found - terms.sum()) <= 1e-4 * max(np.linalg.norm(terms), 0.1), moved


def check_jacobian(row, pull, mode):
    cotangent = cotangent_for(pull.y)
    model = onnx_ops.jacobian(row.model(row.dynamic), pull.of, row.wrt, mode=mode)
    results = runner(model)(pull.feeds)
    for name, g in pull(cotangent).items():
        jacobian = results[f"{name}_jacobian"]
        assert jacobian.shape == pull.y.shape + g.shape
        _assert_close(np.tensordot(cotangent, jacobian, cotangent.ndim), g, name)


def check_per_sample(row, pull, batch_axis, dynamic):
    """Each sample's gradient is that for its part of the cotangent. Says if the axis is a batch."""
    try:
        with warnings.catch_warnings(action="ignore"):
            model = onnx_ops.gradient(
                row.model(dynamic), pull.of, row.wrt, per_sample=True, batch_axis=batch_axis
            )
    except onnx_ops.InputError as error:
        assert "cannot tell along which axis" in str(error) or "batch axis" in str(error)
        return False
    axes = DerivativeRecord.read({p.key: p.value for p in model.metadata_props}).sample_axes
    count = next(x for x in pull.feeds.values() if x.ndim).shape[batch_axis]
    if None in axes.values() or not count:
        return False
    cotangent = cotangent_for(pull.y)
    results = runner(model)(pull.feeds | {f"{pull.of}_grad": cotangent})
    for sample in range(count):
        parts = np.split(cotangent, count, axes[pull.of])
        masked = np.concatenate([x * (i == sample) for i, x in enumerate(parts)], axes[pull.of])
        for name, g in pull(masked).items():
            found = results[f"{name}_grad"][sample]
            if name in axes:
                g = np.split(g, count, axes[name])[sample]
                g = g if g.ndim == found.ndim else g.squeeze(axes[name])
            _assert_close(found, g, name)
    return True
