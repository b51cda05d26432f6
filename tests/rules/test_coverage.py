"""The registry, the test rows, the docs and ONNX's list of operators agree."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_ops import autodiff
from onnx_ops.autodiff.catalogue import NEWEST_OPSET, differentiable_operators
from onnx_ops.graph.schemas import find_schema
from tests import quantised
from tests.rules import checks, derived_checks, operator_table
from tests.rules.differences import runner
from tests.rules.rows import all_rows, row, values


def operators_in(body):
    for node in body.node:
        yield f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        for attribute in node.attribute:
            yield from operators_in(attribute.g)


def test_every_rule_has_a_row():
    tested = {name for entry in all_rows() for name in operators_in(entry.model().graph)}
    ours = {n for n, source in differentiable_operators().items() if source in ("rule", "lowering")}
    # Finite differences cannot check a quantiser's rule, so those have tests of their own.
    texts = [file.read_text() for file in Path(quantised.__file__).parent.glob("test_*.py")]
    tested |= set(
        re.findall(
            r'"((?:com\.microsoft\.)?[A-Z]\w+)"', "".join(texts).replace("ms.", "com.microsoft.")
        )
    )
    assert not sorted(ours - tested)


def test_the_table_in_the_docs_is_current():
    assert operator_table.PAGE.read_text(encoding="utf-8") == operator_table.current_page()


def test_every_standard_operator_from_floats_to_floats_is_covered():
    def has_floats(formals):
        return any("tensor(float)" in name for formal in formals for name in formal.types)

    schemas = (find_schema(s.name, NEWEST_OPSET) for s in onnx.defs.get_all_schemas())
    real = {s.name for s in schemas if s and has_floats(s.inputs) and has_floats(s.outputs)}
    assert real - set(differentiable_operators()) == {"BitCast"}


@pytest.mark.parametrize(
    "wrong",
    [
        lambda node, g: g * (1 - node.output * node.output) * 1.01,
        lambda node, g: g * (1 - node.output * node.output)[::-1],
        lambda node, g: g * np.nan,
        lambda node, g: None,
    ],
)
@pytest.mark.filterwarnings("ignore:no gradient reaches")
def test_the_checks_catch_a_wrong_rule(wrong):
    autodiff.vjp("Tanh")(lambda node, g: [wrong(node, g)])
    entry = row("Tanh", values(3, 4))
    with pytest.raises(AssertionError, match="but the slopes are"):
        checks.check_first_derivatives(entry)
    run, feeds, ones = runner(entry.model()), entry.feeds(), np.ones((3, 4), np.float32)
    with pytest.raises(AssertionError, match="but the slopes are"):
        checks.assert_right(run, feeds, "y0", ones, checks.gradients_of(entry), at_kinks=True)


def test_the_derived_checks_catch_a_derivative_that_is_not_the_gradients():
    entry = row("Mul", values(3, 4), values(3, 4, seed=1))
    pull = derived_checks.Pullback(entry)
    autodiff.vjp("Mul")(lambda node, g: [g * node.inputs[1], g * node.inputs[0] * 1.01])
    for check in (
        derived_checks.check_jvp,
        lambda *both: derived_checks.check_jacobian(*both, "forward"),
        lambda *both: derived_checks.check_per_sample(*both, 0, dynamic=False),
    ):
        with pytest.raises(AssertionError):
            check(entry, pull)
