import pytest

from onnx_ops.ops import OPERATORS
from tests.ops.helpers import SETTINGS


@pytest.fixture(autouse=True)
def _on_the_chosen_provider(provider):
    SETTINGS["provider"] = provider


@pytest.fixture(autouse=True)
def _forget_operators_defined_by_the_test():
    before = dict(OPERATORS)
    yield
    OPERATORS.clear()
    OPERATORS.update(before)
