"""The onnx package's node cases. Most that only spell out a function body run from the module."""

import pytest

from tests.rules.node_cases import all_cases, verdict

# Each gets an error that names its operator. Take a case out once it has a gradient.
REFUSED = {
    "test_ai_onnx_ml_binarizer",
    "test_ai_onnx_ml_tree_ensemble_set_membership",
    "test_dynamicquantizelinear",
    "test_dynamicquantizelinear_max_adjusted",
    "test_dynamicquantizelinear_min_adjusted",
    "test_dynamicquantizelinear_zero_input",
}


@pytest.mark.slow
def test_all_are_right_but_those_that_are_refused():
    # AffineGrid's body has branches that are decided, and Range nodes that read vectors.
    cases = (x for x in all_cases() if "_expanded" not in x.name or "affine_grid" in x.name)
    verdicts = {case.name: found for case in cases if (found := verdict(case))}
    assert not {name: why for name, (kind, why) in verdicts.items() if kind == "wrong"}
    assert {name for name, (kind, _) in verdicts.items() if kind == "refused"} == REFUSED
    assert len(verdicts) > 500
