"""Which tests run, and that with --no-skips none can hide."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

def test_plain(): pass
def test_skips(): pytest.skip("no reason")
@pytest.mark.xfail
def test_expected_to_fail(): assert False
@pytest.mark.gpu
def test_gpu(): assert False
@pytest.mark.large
def test_large(): assert False
@pytest.mark.parametrize("name", ["resnet50"])
def test_large_by_name(corpus_model, name): assert False
"""


@pytest.mark.slow
def test_no_skips_fails_each_kind_of_skip_but_no_deselection(tmp_path):
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text("import pytest\npytest.importorskip('absent_module')")
    options = "-q -p tests.conftest --no-skips --continue-on-collection-errors".split()
    command = [sys.executable, "-m", "pytest", *options, str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 1
    assert "2 failed, 1 passed, 3 deselected, 1 error" in done.stdout, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("body", "status"), [("pytest.skip()", 1), ("pass", 0)])
def test_on_a_gpu_some_test_must_pass(body, status, tmp_path):
    (tmp_path / "pretend.py").write_text(
        "from onnx_ops import runtime\nruntime.session = runtime.device = lambda *_: 'cuda'"
    )
    (tmp_path / "test_a.py").write_text(
        f"import pytest\ndef test_cpu(): pass\ndef test_gpu(provider): {body}"
    )
    options = "-q -p pretend -p tests.conftest --provider cuda".split()
    command = [sys.executable, "-m", "pytest", *options, str(tmp_path)]
    places = {"cwd": Path(__file__).parents[1], "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    done = subprocess.run(command, **places, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert ("No test ran on the GPU" in done.stdout) == bool(status)
