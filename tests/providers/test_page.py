"""examples/web in headless Chromium, used as a visitor uses it."""

import json
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_ops
from tests.providers.real_steps import batch_for
from tests.training.models import stored

EXAMPLE = Path(__file__).parents[2] / "examples/web"
STEPS, BATCH_SIZE, LR = 2, 1, 1e-3


@pytest.fixture
def site(tmp_path):
    """The address of a copy of the example, which is served from `tmp_path`."""
    if not (shutil.which("chromium") and (EXAMPLE / "node_modules/playwright-core").exists()):
        pytest.skip("it needs chromium, and `make web`")
    for name in ("index.html", "page.mjs", "training.mjs", "node_modules"):
        (tmp_path / name).symlink_to(EXAMPLE / name)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def output_of(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
def test_the_page_trains_as_python_does_on_webgpu_and_on_wasm(site, corpus_model, tmp_path):
    model, data = corpus_model("crnn"), batch_for("crnn")
    np.savez(tmp_path / "data.npz", **data)
    options = f"--loss ctc --layout time-first --optimizer sgd --lr {LR} --clip-norm 5".split()
    prepare = [sys.executable, EXAMPLE / "prepare.py", model, tmp_path / "data.npz"]
    output_of(*prepare, "--folder", tmp_path / "data", *options)

    driver = ["node", Path(__file__).with_name("drive_page.mjs"), shutil.which("chromium"), site]
    losses = json.loads(output_of(*driver, "webgpu,wasm", STEPS, BATCH_SIZE, tmp_path))

    loss = onnx_ops.Loss("ctc", layout="time-first")
    trainer = onnx_ops.Trainer(model, loss=loss, optimizer="sgd", lr=LR, clip_norm=5, threads=1)
    expected = [
        trainer.step({name: x[step % 2 :][:BATCH_SIZE] for name, x in data.items()})
        for step in range(2 * STEPS)
    ]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    trainer.save(tmp_path / "python.onnx")
    files = (model, tmp_path / "tuned.onnx", tmp_path / "python.onnx")
    before, ours, theirs = (stored(onnx.load(path)) for path in files)
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        moved = np.linalg.norm(weight - before[name])
        assert np.linalg.norm(ours[name] - weight) <= 0.02 * moved, name
