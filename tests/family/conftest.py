from tests.ops.conftest import _on_the_chosen_provider, both_paths  # noqa: F401
