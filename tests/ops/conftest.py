import pytest

from tests.native.running import needs_library
from tests.ops.helpers import SETTINGS


@pytest.fixture(autouse=True)
def _on_the_chosen_provider(provider):
    SETTINGS["provider"] = provider


@pytest.fixture(params=["graph", pytest.param("native", marks=[pytest.mark.slow, needs_library])])
def both_paths(request, monkeypatch):
    """Run a test on the operators' graph bodies, and again on their native kernels."""
    monkeypatch.setitem(SETTINGS, "native", request.param == "native")
