import pytest

from onnx_ops.autodiff.registry import RULES
from onnx_ops.ops import OPERATORS
from tests.ops.helpers import SETTINGS


@pytest.fixture(autouse=True)
def _on_the_chosen_provider(provider):
    SETTINGS["provider"] = provider


@pytest.fixture(autouse=True)
def _forget_what_the_test_registers():
    copies = [(registry, dict(registry)) for registry in (OPERATORS, RULES)]
    yield
    for registry, before in copies:
        registry.clear()
        registry.update(before)
