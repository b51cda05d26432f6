"""The product with packed levels, against onnxruntime's MatMulNBits."""

import numpy as np
import pytest

import onnx_ops
from tests.native.running import instruction_sets, model_of, native_session, needs_library
from tests.quantised import single_nodes
from tests.quantised.test_packed_weights import n_bits
from tests.training.models import noise, run

pytestmark = needs_library


def product(x, stored, attrs, transposed, /, instructions="", threads=1, **changes):
    rows = attrs["N"]
    inputs = {"x": x, "levels": stored["b"], "scales": stored["s"].reshape(rows, -1)}
    inputs |= {"zeros": stored["z"].reshape(rows, -1)} if "z" in stored else {}
    given = {"K": attrs["K"], "bits": attrs["bits"], "transposed": transposed}
    inputs, given = ({k: changes.get(k, x) for k, x in side.items()} for side in (inputs, given))
    node = single_nodes.node("PackedProduct", " ".join(inputs), **given)
    node.domain = "onnx_ops.fused"
    return native_session(model_of(node, inputs), instructions, threads).run(None, inputs)[0]


def layer(stored, attrs, x):
    node = single_nodes.node("ms.MatMulNBits", f"x {' '.join(stored)}", **attrs)
    return single_nodes.model_of([node], {"x": x}, stored)


@pytest.mark.parametrize("zeros", [None, "packed"])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("block", "width", "rows"), [(16, 1, 1), (32, 210, 333), (256, 330, 7)])
def test_both_products_in_each_instruction_set(block, width, rows, bits, zeros):
    stored, attrs = n_bits(bits, block, width, zeros, rows)
    basis = np.eye(width, dtype=np.float32)
    weight = run(layer(stored, attrs, basis), {"x": basis})["y"].T
    for transposed, matrix in enumerate([weight, weight.T]):
        x = noise(0, 3, 101, len(matrix))
        x[0, 0, 0] = np.nan
        for name in instruction_sets():
            found = product(x, stored, attrs, transposed, name)
            np.testing.assert_allclose(found, x @ matrix, atol=1e-5 * 2**bits)
        np.testing.assert_array_equal(product(x, stored, attrs, transposed, threads=3), found)
        assert product(x[:0], stored, attrs, transposed).shape == (0, *found.shape[1:])


def test_a_gradient_file_runs_on_the_kernel():
    stored, attrs = n_bits(4, 32, 70, "packed")
    model = onnx_ops.gradient(layer(stored, attrs, x := noise(0, 5, 70)), wrt="x")
    feeds = {"x": x, "y_grad": noise(1, 5, 6)}
    assert [function.name for function in model.functions] == ["PackedProduct"]
    found = run(native_session(model), feeds)["x_grad"]
    np.testing.assert_allclose(found, run(model, feeds)["x_grad"], atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 3}, "bits must be"),
        ({"K": 200}, "the blocks for K values"),
        ({"K": 65}, "the last axis of x"),
        ({"levels": np.zeros((6, 3, 12), np.uint8)}, "a block must hold"),
        ({"levels": np.zeros((6, 3, 16), np.int8)}, "levels must be uint8"),
        ({"zeros": np.zeros((6, 1), np.uint8)}, "one level for each block"),
        ({"scales": np.zeros((5, 3), np.float32)}, "scales must have the shape"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(Exception, match=message):
        product(noise(0, 2, 70), *n_bits(4, 32, 70, "packed"), 1, **changes)
