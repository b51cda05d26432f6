import pytest

from onnx_ops import ProviderError, runtime
from onnx_ops.autodiff.registry import USER_LOWERINGS, USER_RULES
from onnx_ops.graph.overrides import FOREIGN_OUTPUTS, OVERRIDDEN
from onnx_ops.ops import OPERATORS
from tests import corpus


def pytest_addoption(parser):
    parser.addoption("--provider", choices=["cpu", "cuda"], default="cpu")
    parser.addoption("--full-corpus", action="store_true", help="also test the large real models")


@pytest.fixture(autouse=True)
def _forget_what_the_test_registers():
    tables = (OPERATORS, USER_RULES, USER_LOWERINGS, OVERRIDDEN, FOREIGN_OUTPUTS)
    copies = [table.copy() for table in tables]
    yield
    for table, before in zip(tables, copies, strict=True):
        table.clear()
        table.update(before)


@pytest.fixture(scope="session")
def provider(request):
    try:
        return runtime.device(request.config.getoption("--provider"))
    except ProviderError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def corpus_model(request):
    """A function from a real model's name to its file. Its `case.npz` lies beside it."""

    def path_of(name):
        if name in corpus.LARGE and not request.config.getoption("--full-corpus"):
            pytest.skip("a large model: run `make test-corpus`")
        if not corpus.model_path(name).exists():
            pytest.skip("the real models are not built: run `make corpus`")
        return corpus.model_path(name)

    return path_of
