import math

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import InputError, Optimizer, Schedule
from tests.training.models import (
    classes_batch,
    classifier,
    ctc_batch,
    noise,
    parse,
    plain_session,
    run,
    stored,
    tagger,
)


def following(results):
    return {
        key.replace("next/", "state/", 1): x
        for key, x in results.items()
        if key.startswith("next/")
    }


def weights_of(state):
    return {key.split("/", 2)[2]: x for key, x in state.items() if key.startswith("state/weight/")}


def warm_cosine(step):
    return min(1, (step + 1) / 5) * (
        0.1 + 0.45 * (1 + math.cos(math.pi * min(1, max(0, step - 5) / 35)))
    )


@pytest.mark.parametrize(
    ("optimizer", "peer", "options", "clip", "scheduled"),
    [
        ("sgd", "SGD", {"momentum": 0.9}, None, False),
        (Optimizer("sgd", momentum=0, weight_decay=0.1), "SGD", {"weight_decay": 0.1}, 0.3, True),
        ("adam", "Adam", {}, None, False),
        (
            Optimizer("adam", weight_decay=0.1, betas=(0.8, 0.9), eps=1e-2),
            "Adam",
            {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-2},
            None,
            False,
        ),
        ("adamw", "AdamW", {}, 0.3, True),
    ],
)
def test_fifty_steps_track_pytorch(provider, optimizer, peer, options, clip, scheduled):
    torch = pytest.importorskip("torch")
    model = classifier()
    schedule = Schedule(warmup_steps=5, total_steps=40, final_factor=0.1) if scheduled else None
    settings = {
        "loss": "cross-entropy",
        "optimizer": optimizer,
        "lr": 0.02,
        "clip_norm": clip,
        "schedule": schedule,
    }
    step = onnx_ops.train_step(model, **settings)
    onnx.checker.check_model(step, full_check=True)
    session, state = plain_session(step), {}
    trainer = onnx_ops.Trainer(model, **settings, provider=provider, threads=1)
    w = {name: torch.tensor(x, requires_grad=True) for name, x in stored(model).items()}
    reference = getattr(torch.optim, peer)(w.values(), lr=0.02, **options)
    for index in range(50):
        batch = classes_batch(index)
        logits = (torch.tensor(batch["x"]) @ w["w1"] + w["b1"]).tanh() @ w["w2"]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(batch["labels"]))
        reference.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(w.values(), clip or math.inf)
        reference.param_groups[0]["lr"] = 0.02 * (warm_cosine(index) if scheduled else 1)
        reference.step()
        state = following(results := run(session, batch | state))
        np.testing.assert_allclose([results["loss"], trainer.step(batch)], loss.item(), rtol=1e-4)
        np.testing.assert_allclose(
            [results["gradient_norm"], trainer.gradient_norm], norm, rtol=1e-4
        )
    for found in (weights_of(state), stored(trainer.to_proto())):
        for name, expected in w.items():
            np.testing.assert_allclose(found[name], expected.detach(), atol=1e-5)


def test_a_schedule_holds_its_height_before_the_cosine():
    model = parse("g (float[1] x) => (float[1] y) { y = Mul(x, w) }", w=np.float32([0]))
    schedule = Schedule(warmup_steps=2, hold_steps=2, total_steps=7)
    trainer = onnx_ops.Trainer(
        model,
        loss=lambda model: -model["y"].sum(),
        wrt="w",
        optimizer=onnx_ops.Optimizer("sgd", momentum=0),
        lr=1,
        schedule=schedule,
        threads=1,
    )
    losses = [trainer.step({"x": np.float32([1])}) for _ in range(9)]
    np.testing.assert_allclose(-np.diff(losses), [0.5, 1, 1, 1, 1, 0.75, 0.25, 0], atol=1e-6)


def test_two_files_average_gradients():
    settings = {"loss": "cross-entropy", "optimizer": "sgd", "lr": 0.1, "clip_norm": 0.5}
    whole, gradients, update = (
        plain_session(onnx_ops.train_step(classifier(), **settings, part=part))
        for part in (None, "gradients", "update")
    )
    together, apart = {}, {}
    for index in range(3):
        batch = classes_batch(index)
        together = following(run(whole, batch | together))
        weights = {key: x for key, x in apart.items() if key.startswith("state/weight/")}
        a, b = (
            run(gradients, {k: x[half::2] for k, x in batch.items()} | weights) for half in (0, 1)
        )
        sums = {key: a[key] + b[key] for key in a if key.startswith("gradient/")}
        apart = following(run(update, sums | apart | {"gradient_scale": np.array(0.5, np.float32)}))
    for key, expected in together.items():
        np.testing.assert_allclose(apart[key], expected, atol=1e-6)


def test_the_learning_rate_is_an_input():
    step = onnx_ops.train_step(classifier(), loss="cross-entropy", optimizer="sgd", lr=0.1)
    start, batch = stored(classifier())["w2"], classes_batch(0)
    default = run(step, batch)["next/weight/w2"]
    tripled = run(step, batch | {"learning_rate": np.array(0.3, np.float32)})["next/weight/w2"]
    np.testing.assert_allclose(tripled - start, 3 * (default - start), atol=1e-6)


def test_a_gradient_that_is_not_finite_changes_nothing():
    session = plain_session(onnx_ops.train_step(classifier(), loss="cross-entropy"))
    bad = classes_batch(0) | {"x": np.full((16, 4), np.nan, np.float32)}
    first = run(session, bad)
    assert first["skipped"]
    good = run(session, classes_batch(1) | following(first))
    np.testing.assert_equal(good, run(session, classes_batch(1)))
    assert not good["skipped"]
    np.testing.assert_equal(following(run(session, bad | following(good))), following(good))


def test_samples_with_too_few_frames_are_counted():
    batch = ctc_batch(0) | {
        "labels": np.array([[1, 1, 1], [1, 2, 3], [2, 2, 2], [1, 1, 2]]),
        "label_lengths": np.array([3, 3, 1, 3]),
        "logits_lengths": np.array([4, 3, 1, 3]),
    }
    assert run(onnx_ops.train_step(tagger(), loss="ctc"), batch)["too_short"] == 2


def test_frozen_weights_are_not_state():
    step = onnx_ops.train_step(classifier(), loss="cross-entropy", wrt=["w2"])
    names = {x.name for x in step.graph.input}
    assert names == {
        "x",
        "labels",
        "learning_rate",
        "state/step",
        "state/weight/w2",
        "state/m/w2",
        "state/v/w2",
    }


@pytest.mark.parametrize("wrt", [None, ["s", "t"]])
@pytest.mark.parametrize("asked", [False, True])
def test_batch_norm_follows_pytorch(provider, asked, wrt):
    torch = pytest.importorskip("torch")
    model = parse(
        """g (float[N,2,5] x) => (float[N,2,5] y) {
            c = Conv(x, k)
            y = BatchNormalization<momentum=0.8>(c, s, t, mean, variance)
        }""",
        opset=12,
        k=noise(0, 2, 2, 1),
        s=noise(1, 2),
        t=noise(2, 2),
        mean=noise(3, 2),
        variance=abs(noise(4, 2)),
    )
    settings = {
        "loss": "mse",
        "optimizer": "sgd",
        "lr": 0.01,
        "wrt": wrt,
        "update_batch_norm": asked,
    }
    trainer = onnx_ops.Trainer(model, **settings, provider=provider, threads=1)
    session, state = plain_session(onnx_ops.train_step(model, **settings)), {}
    w = {name: torch.tensor(x) for name, x in stored(model).items()}
    reference = torch.optim.SGD([w[name].requires_grad_() for name in wrt or "kst"], 0.01, 0.9)
    for index in range(5):
        batch = {"x": noise(index, 3, 2, 5), "targets": noise(index + 9, 3, 2, 5)}
        c = torch.conv1d(torch.tensor(batch["x"]), w["k"])
        y = torch.nn.functional.batch_norm(c, w["mean"], w["variance"], w["s"], w["t"], asked, 0.2)
        reference.zero_grad()
        torch.nn.functional.mse_loss(y, torch.tensor(batch["targets"])).backward()
        reference.step()
        trainer.step(batch)
        state = following(run(session, batch | state))
    for found in (stored(trainer.to_proto()), stored(model) | weights_of(state)):
        for name, expected in w.items():
            np.testing.assert_allclose(found[name], expected.detach(), atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adamm"}, "Did you mean"),
        ({"lr": float("nan")}, "`lr` must be a finite number"),
        ({"clip_norm": 0}, "`clip_norm` must be"),
        ({"wrt": ["x"]}, "cannot be trained"),
        ({"update_batch_norm": True}, "no BatchNormalization"),
        ({"part": "both"}, "`part` must be"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        onnx_ops.train_step(classifier(), loss="cross-entropy", **settings)
