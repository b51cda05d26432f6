"""Dropout acts in every step. Evaluation has no dropout, and no statistics of the batch."""

import numpy as np
import pytest

import onnx_ops
from onnx_ops import Optimizer, Trainer, graph
from onnx_ops.graph import op
from tests.training.models import noise, parse, run

SIZE = 2000
ONES = {"x": np.ones((1, SIZE), np.float32)}


def dropped(x):
    return op.Dropout(x, 0.5, True)


PLACES = {
    "main graph": dropped,
    "branch": lambda x: graph.cond(x.sum() > 0, lambda: [dropped(x)], lambda: [x])[0],
    "loop": lambda x: graph.loop(lambda _, state: [dropped(state)], 1, [x])[0],
    "scan": lambda x: graph.scan(lambda row: [dropped(row)], [], [x])[0],
    "function": lambda x: graph.call(dropped, [x], name="Drop", domain="test")[0],
}


def with_dropout(place):
    """With both weights at one, each output is 0 or 2 in training, and 1 in evaluation."""
    x = graph.input("x", np.float32, ["batch", SIZE])
    before, after = (graph.weight(name, np.ones(SIZE, np.float32)) for name in ("before", "after"))
    return graph.build([x], {"y": PLACES[place](x * before) * after})


def squares(model):
    return (model["y"] ** 2).mean()


@pytest.mark.parametrize(
    ("place", "wrt"),
    [*((place, "after") for place in PLACES), ("main graph", "before"), ("function", "before")],
)
def test_dropout_acts_in_steps_alone_whatever_is_frozen(place, wrt):
    model, plain = with_dropout(place), Optimizer("sgd", momentum=0)
    trainer = Trainer(model, loss=squares, wrt=wrt, optimizer=plain, lr=1, threads=1)
    assert trainer.evaluate(ONES)["loss"] == pytest.approx(1)
    np.testing.assert_array_equal(trainer.predict(ONES)["y"], ONES["x"])
    loss = trainer.step(ONES)
    kept = trainer.weights()[wrt] != 1
    assert 0.4 < kept.mean() < 0.6
    assert loss == pytest.approx(4 * kept.mean(), rel=1e-4)  # one mask, forward and backward
    trainer.step(ONES)
    assert 0.68 < (trainer.weights()[wrt] != 1).mean() < 0.82  # and another in the next step
    for make in (onnx_ops.train_step, onnx_ops.gradient):
        assert run(make(model, loss=squares, wrt=wrt), ONES)["loss"] == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("place", ["branch", "loop", "scan"])
def test_a_gradient_through_dropout_in_a_body_is_refused(place):
    with pytest.raises(onnx_ops.GradientError, match="draws random numbers"):
        Trainer(with_dropout(place), loss=squares, wrt="before", threads=1)


def test_each_run_of_the_model_draws_its_own_mask():
    def loss(model):
        return ((model["y"] - model()["y"]) ** 2).mean()

    trainer = Trainer(with_dropout("main graph"), loss=loss, threads=1)
    assert trainer.evaluate(ONES)["loss"] == 0
    assert trainer.step(ONES) == pytest.approx(2, abs=0.3)


def test_a_dropout_that_the_file_has_off_stays_off():
    x = graph.input("x", np.float32, ["batch", SIZE])
    model = graph.build([x], {"y": op.Dropout(x * graph.weight("w", ONES["x"]), 0.5, False)})
    assert Trainer(model, loss=squares, wrt="w", threads=1).step(ONES) == pytest.approx(1)


@pytest.mark.parametrize("training_mode", [0, 1])
def test_evaluation_uses_the_stored_statistics(training_mode):
    outputs = "y, mean, variance" if training_mode else "y"
    model = parse(
        f"""g (float[batch, 3] x) => (float[batch, 3] y) {{
            {outputs} = BatchNormalization<training_mode = {training_mode}>(x, s, b, m, v) }}""",
        s=noise(0, 3), b=noise(1, 3), m=noise(2, 3), v=noise(3, 3) ** 2 + 1,
    )  # fmt: skip
    trainer, x = Trainer(model, loss=squares, update_batch_norm=True, threads=1), noise(4, 8, 3)
    trainer.step({"x": x})
    w = trainer.weights()
    np.testing.assert_allclose(w["m"], 0.9 * noise(2, 3) + 0.1 * x.mean(0), rtol=1e-5)
    expected = (x - w["m"]) / np.sqrt(w["v"] + 1e-5) * w["s"] + w["b"]
    np.testing.assert_allclose(trainer.predict({"x": x})["y"], expected, atol=1e-5)
    assert trainer.evaluate({"x": x})["loss"] == pytest.approx((expected**2).mean(), rel=1e-5)
    np.testing.assert_equal(trainer.weights(), w)
