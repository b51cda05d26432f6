from dataclasses import dataclass

import pytest

import onnx_ops
from onnx_ops.cli import main
from tests.validation.models import network


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Run a command in an empty folder that holds `model.onnx`. A stray exception fails."""
    monkeypatch.chdir(tmp_path)
    onnx_ops.save(network(), "model.onnx")

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        outcome = Outcome(ending.value.code, *capfd.readouterr())
        assert "error: unexpected" not in outcome.err
        return outcome

    return run
