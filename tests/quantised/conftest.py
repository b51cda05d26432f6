from functools import cache

import pytest

from tests.quantised.converted import convert


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """A function from a form's name to the small network's file in that form."""
    return cache(lambda form: convert(form, tmp_path_factory.mktemp("converted")))
