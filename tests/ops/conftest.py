import pytest

from tests.ops.helpers import SETTINGS


@pytest.fixture(autouse=True)
def _on_the_chosen_provider(provider):
    SETTINGS["provider"] = provider
