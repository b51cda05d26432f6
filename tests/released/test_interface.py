"""Today's interface has all of the released one: names, members, parameters, defaults and flags."""

import json

import pytest

import onnx_ops
from tests.released.interface import breaks, describe
from tests.released.runs import FILES

RELEASED = json.loads((FILES / "interface.json").read_text())


def test_nothing_released_is_gone_or_changed():
    assert not list(breaks(RELEASED, describe()))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda model, provider="cpu", threads=None, *, new=1: 0, None),
        (lambda model, provider="cpu": 0, "`threads` is gone"),
        (lambda model, provider="cuda", threads=None: 0, "`provider` defaults to 'cuda'"),
        (lambda model, provider, threads=None: 0, "`provider` defaults to None"),
        (lambda model, threads=None, provider="cpu": 0, "`provider` moved"),
        (lambda model, provider="cpu", *, threads=None: 0, "`threads` is KEYWORD_ONLY"),
        (lambda model, provider="cpu", threads=None, *, new: 0, "`new` is new and required"),
    ],
)
def test_the_comparison_notices(function, expected, monkeypatch):
    monkeypatch.setitem(vars(onnx_ops), "session", function)
    found = list(breaks(RELEASED, describe()))
    assert found[0].startswith(f"session: {expected}") if expected else not found


def test_the_attributes_of_a_trainer():
    trainer = onnx_ops.Trainer(FILES / "dense.onnx", loss="mse", lr=0.5, threads=1)
    counters = trainer.steps, trainer.batches, trainer.skipped_steps, trainer.too_short
    assert (trainer.lr, *counters) == (0.5, 0, 0, 0, 0)
    assert isinstance(trainer.gradient_norm, float)
