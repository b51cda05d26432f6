from tests.ops.conftest import _on_the_chosen_provider  # noqa: F401
