import pytest

from tests.training.models import command


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def onnx_ops_says(capsys):
    """Runs a command line on one thread, checks its status, and returns all that it printed."""

    def run(line, status=0):
        found = command(*line.split(), "--threads", 1)
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        assert "error: unexpected" not in printed
        return printed

    return run
