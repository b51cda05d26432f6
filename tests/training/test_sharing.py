"""A Trainer's weights from outside: reading, setting, predicting, threads, forks and pickling."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import InputError, Trainer
from onnx_ops.graph.files.snapshot import Snapshot
from onnx_ops.graph.reading import importer
from tests.training.models import classes_batch, noise, run, stored, two_layers


@pytest.fixture
def trainer(provider):
    return Trainer(two_layers(), loss="cross-entropy", lr=0.05, provider=provider, threads=1)


def test_predict_is_the_saved_model_and_needs_no_labels(trainer):
    x = noise(0, 3, 4)
    for index in range(2):
        trainer.step(batch := classes_batch(index))
        expected = run(trainer.to_proto(), {"x": x})
        np.testing.assert_allclose(trainer.predict({"x": x})["y"], expected["y"], atol=1e-5)
    assert trainer.predict(batch).keys() == {"y"}
    with pytest.raises(InputError, match="'x'"):
        trainer.predict({"labels": batch["labels"]})


def test_several_files_predict_from_their_own_inputs():
    models, x = {"a": two_layers(), "b": two_layers(seed=9)}, noise(0, 3, 4)
    trainer = Trainer(models, loss=lambda m: (m["a"]["y"] * m["b"]["y"]).sum(), threads=1)
    assert trainer.predict({"b.x": x}).keys() == {"b.y"}
    found = trainer.predict({"b.x": -x, "x": x})
    np.testing.assert_allclose(found["a.y"], run(models["a"], {"x": x})["y"], atol=1e-6)
    np.testing.assert_allclose(found["b.y"], run(models["b"], {"x": -x})["y"], atol=1e-6)
    with pytest.raises(InputError, match="one of 'a', 'b'"):
        trainer.to_proto()


def test_weights_are_copied_in_both_directions(trainer):
    before = trainer.weights()
    trainer.step(classes_batch(0))
    np.testing.assert_equal(before, stored(two_layers()))
    other = two_layers(seed=9)
    trainer.set_weights(given := {name: x.copy() for name, x in stored(other).items()})
    for array in (*given.values(), *trainer.weights().values()):
        array[...] = 0
    assert trainer.to_proto() == other
    fresh, batch = Trainer(other, loss="cross-entropy", threads=1), classes_batch(1)
    assert trainer.step(batch) == pytest.approx(fresh.step(batch), rel=1e-3)


def test_some_weights_are_set_from_lists(trainer):
    trainer.set_weights({"head.bias": [1, 2, 3]})
    np.testing.assert_equal(trainer.weights(), stored(two_layers()) | {"head.bias": [1, 2, 3]})


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"head.bais": np.zeros(3)}, "Did you mean 'head.bias'"),
        ({"head.bias": np.zeros(1)}, r"shape \[3\], not \[1\]"),
        ({"head.bias": [0, np.nan, 0]}, "no NaN"),
        ({"head.bias": [0, 1e300, 0]}, "too large for float32"),
        ({"head.bias": ["a", "b", "c"]}, "must hold numbers"),
    ],
)
def test_refused_weights_change_nothing(trainer, bad, message):
    with pytest.raises(InputError, match=message):
        trainer.set_weights({"body.bias": np.zeros(5), **bad})
    np.testing.assert_equal(trainer.weights(), stored(two_layers()))


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_pickling_says_what_to_do_instead(trainer, duplicate):
    with pytest.raises(InputError, match=r"cannot be pickled.*checkpoint"):
        duplicate(trainer)


def test_the_file_is_read_and_imported_once(tmp_path, monkeypatch):
    imports, read_main = [], importer._Importer.read_main
    monkeypatch.setattr(
        importer._Importer, "read_main", lambda x: imports.append(x) or read_main(x)
    )
    reads, read = [], Snapshot._read
    monkeypatch.setattr(Snapshot, "_read", lambda *x: reads.append(x) or read(*x))
    onnx.save(two_layers(), path := tmp_path / "model.onnx")

    def loss(model):
        return onnx_ops.Loss("cross-entropy")(model) + model(x=-model["x"])["y"].mean()

    trainer, batch = Trainer(path, loss=loss, threads=1), classes_batch(0)
    path.write_bytes(b"something else")
    for method in (trainer.step, trainer.evaluate, trainer.predict):
        method(batch)
    trainer.save_checkpoint(tmp_path / "checkpoint")
    trainer.save(path)
    assert len(reads) == len(imports) == 1
    np.testing.assert_equal(stored(onnx.load(path)), trainer.weights())


def test_calls_from_several_threads_take_turns(trainer, provider, tmp_path):
    """Every step has the same batch, so the states are those of one thread, in any order."""
    alone = Trainer(two_layers(), loss="cross-entropy", lr=0.05, provider=provider, threads=1)
    batch, states, losses = classes_batch(0), [alone.to_proto()], []
    for _ in range(60):
        losses.append(alone.step(batch))
        states.append(alone.to_proto())

    def work(index):
        loss = trainer.step(batch)
        trainer.save_checkpoint(tmp_path / "checkpoint")
        trainer.evaluate(batch)
        assert trainer.to_proto() in states
        return loss

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(work, range(60))) == sorted(losses)
    assert trainer.to_proto() == states[-1]


FORKING = """
import os, signal, sys, threading
import numpy as np
from onnx_ops import Trainer
from tests.training.models import classes_batch, classifier

def new():
    return Trainer(classifier(hidden=512), loss="cross-entropy", threads=2)

trainer, batch, done = new(), classes_batch(0, 64), threading.Event()
trainer.step(batch), trainer.evaluate(batch)

def keep_stepping():
    while not done.wait(0.001):
        trainer.step(batch)

def check():
    trainer.step(batch), trainer.evaluate(batch)
    fresh = new()
    for _ in range(trainer.steps):
        fresh.step(batch)
    np.testing.assert_equal(trainer.weights(), fresh.weights())

thread, children = threading.Thread(target=keep_stepping, daemon=True), []
for busy in (False, True, True):
    if busy and not thread.is_alive():
        thread.start()
    child = os.fork()
    if not child:
        signal.alarm(100)  # a child that hangs must not outlive the test
        check()
        sys.exit(0)  # through the interpreter's whole shutdown
    done.wait(0.02)
    children.append(child)
done.set()
thread.join()
assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
check()
"""


FORKING_DURING_NESTED_CALLS = """
import os, threading, time
from onnx_ops import Trainer
from tests.training.models import classes_batch, classifier

inside, scores = threading.Event(), []

def batches():
    inside.set()
    time.sleep(0.05)  # the fork now waits for this evaluation
    teacher = Trainer(classifier(), loss="cross-entropy", threads=1)
    teacher.predict(classes_batch(0))
    yield classes_batch(0)

student = Trainer(classifier(), loss="cross-entropy", threads=1)
thread = threading.Thread(target=lambda: scores.append(student.evaluate(batches())))
thread.start()
inside.wait()
if not (child := os.fork()):
    os._exit(0)
thread.join()
assert os.waitpid(child, 0)[1] == 0 and scores
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.parametrize("script", [FORKING, FORKING_DURING_NESTED_CALLS], ids=["steps", "nested"])
def test_a_fork_waits_for_a_whole_call_and_the_child_exits(script, monkeypatch):
    command, root = [sys.executable, "-c", script], Path(__file__).parents[2]
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")  # the package must set it itself
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_a_transform_that_fails_as_it_runs_loses_no_weight():
    def guarded(direction, weight, slots, step):
        return onnx_ops.graph.guarded(direction, step > 0, "no further")

    optimizer = [onnx_ops.Transform("guarded", guarded)]
    trainer = Trainer(two_layers(), loss="cross-entropy", optimizer=optimizer, threads=1)
    with pytest.raises(Exception, match="no further"):
        trainer.step(classes_batch(0))
    np.testing.assert_equal(trainer.weights(), stored(two_layers()))
