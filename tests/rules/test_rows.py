"""Every row of every table, against finite differences on onnxruntime."""

import pytest

from tests.rules import checks
from tests.rules.rows import all_rows

ROWS = all_rows()
# A linear operator has no second derivative by its input.
pytestmark = pytest.mark.filterwarnings("ignore:no gradient reaches")


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_gradients_match_finite_differences(row):
    checks.check_first_derivatives(row)
    if row.twice:
        checks.check_second_derivatives(row)


@pytest.mark.gpu
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_the_gpu_agrees_with_the_cpu(row, provider):
    checks.check_on(provider, row)
