"""Loss functions, several files, groups and transforms end at the weights that PyTorch reaches."""

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import Loss, Optimizer, Trainer, Transform, graph
from onnx_ops.graph import op
from tests.training.models import (
    classes_batch,
    noise,
    parse,
    plain_session,
    run,
    stored,
    two_layers,
)

torch = pytest.importorskip("torch")
F = torch.nn.functional
STEPS, LR = 12, 0.03


def leaves(arrays):
    return {name: torch.tensor(x, requires_grad=True) for name, x in arrays.items()}


def forward(w, x):
    """`two_layers` in PyTorch."""
    hidden = torch.tanh(x @ w["body.weight"] + w["body.bias"])
    return hidden, hidden @ w["head.weight"] + w["head.bias"]


def follow(trainer, weights, terms_of, batch_of, optimizer=None):
    """Train both sides. Each step's terms and the last weights must agree."""
    optimizer = optimizer or torch.optim.AdamW(weights.values(), LR)
    for batch in map(batch_of, range(STEPS)):
        terms = terms_of({name: torch.tensor(x) for name, x in batch.items()})
        total = sum(terms.values()) if isinstance(terms, dict) else terms
        assert trainer.step(batch) == pytest.approx(total.item(), rel=1e-4)
        named = {k: x.item() for k, x in terms.items()} if isinstance(terms, dict) else {}
        assert trainer.terms == pytest.approx(named, rel=1e-4)
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
    assert trainer.weights().keys() == weights.keys()
    assert_reached(trainer.weights(), weights)


def assert_reached(arrays, weights, prefix=""):
    assert arrays
    for name, array in arrays.items():
        np.testing.assert_allclose(array, weights[prefix + name].detach(), atol=2e-5, err_msg=name)


def step_file_weights(step, batch_of):
    session, state = plain_session(step), {}
    for index in range(STEPS):
        results = run(session, batch_of(index) | state)
        state = {f"state/{k[5:]}": x for k, x in results.items() if k.startswith("next/")}
    return {k.removeprefix("state/weight/"): x for k, x in state.items() if "/weight/" in k}


def test_two_terms_with_an_inner_value(provider):
    def loss(model):
        goal = graph.input("goal", np.float32, ["batch", 3])
        fit = ((model["y"] - goal) ** 2).mean()
        return {"fit": fit, "sparse": 0.3 * abs(model["hidden"]).mean()}

    def terms(batch):
        hidden, y = forward(weights, batch["x"])
        return {"fit": F.mse_loss(y, batch["goal"]), "sparse": 0.3 * hidden.abs().mean()}

    def batch_of(index):
        return {"x": noise(index, 6, 4), "goal": noise(index + 50, 6, 3)}

    weights = leaves(stored(model := two_layers()))
    follow(Trainer(model, loss=loss, lr=LR, provider=provider, threads=1), weights, terms, batch_of)
    step = onnx_ops.train_step(model, loss=loss, lr=LR)
    assert_reached(step_file_weights(step, batch_of), weights)


def test_contrastive_towers_with_a_learnt_temperature(provider):
    def loss(model):
        other = model(x=graph.input("positive", np.float32, ["batch", 4]))
        a, b = (y / op.Sqrt((y * y).sum(1, keepdims=True)) for y in (model["y"], other["y"]))
        scores = a @ b.transpose(1, 0) * op.Exp(graph.weight("log_scale", 1.0))
        return op.SoftmaxCrossEntropyLoss(scores, graph.arange(scores.size(0)))

    def terms(batch):
        a, b = (F.normalize(forward(weights, batch[name])[1]) for name in ("x", "positive"))
        return F.cross_entropy(a @ b.T * weights["log_scale"].exp(), torch.arange(len(a)))

    def batch_of(index):
        x = noise(index, 4 + index % 3, 4)
        return {"x": x, "positive": x + noise(index + 50, *x.shape) / 3}

    weights = leaves(stored(model := two_layers()) | {"log_scale": np.float32(1)})
    trainer = Trainer(model, loss=loss, lr=LR, provider=provider, threads=1)
    follow(trainer, weights, terms, batch_of)
    assert stored(trainer.to_proto()).keys() == stored(model).keys()
    step = onnx_ops.train_step(model, loss=loss, lr=LR)
    assert_reached(step_file_weights(step, batch_of), weights)


def test_two_files_with_the_same_names_and_other_opsets(provider, tmp_path):
    def loss(models):
        decoded = models["decoder"](x=models["encoder"]["y"])
        return Loss("cross-entropy")(decoded)

    def terms(batch):
        _, code = forward({k.removeprefix("encoder."): w for k, w in weights.items()}, batch["x"])
        return F.cross_entropy(code.sigmoid() @ weights["decoder.head.weight"], batch["labels"])

    decoder = parse(
        """g (float[batch, 3] x) => (float[batch, 3] y) {
            hidden = Sigmoid(x)  y = MatMul(hidden, "head.weight") }""",
        opset=11,
        **{"head.weight": noise(9, 3, 3)},
    )
    models = {"encoder": two_layers(), "decoder": decoder}
    weights = leaves({f"{k}.{n}": x for k, m in models.items() for n, x in stored(m).items()})
    trainer = Trainer(models, loss=loss, lr=LR, provider=provider, threads=1)
    follow(trainer, weights, terms, classes_batch)
    trainer.save(tmp_path / "tuned")
    assert {x.name for x in (tmp_path / "tuned").iterdir()} == {"encoder.onnx", "decoder.onnx"}
    for key, model in models.items():
        saved = onnx.load(tmp_path / "tuned" / f"{key}.onnx")
        assert (saved.graph.node, saved.opset_import) == (model.graph.node, model.opset_import)
        assert saved == trainer.to_proto(key)
        assert_reached(stored(saved), weights, f"{key}.")

    def prefixed(index):
        return dict(zip(["encoder.x", "labels"], classes_batch(index).values(), strict=True))

    step = onnx_ops.train_step(models, loss=loss, lr=LR)
    assert_reached(step_file_weights(step, prefixed), weights)


def classified(weights):
    return lambda batch: F.cross_entropy(forward(weights, batch["x"])[1], batch["labels"])


@pytest.mark.parametrize(
    ("name", "peer", "shared", "own"),
    [
        ("adamw", "AdamW", {}, {"betas": (0.5, 0.9), "eps": 1e-3}),
        ("adam", "Adam", {}, {"betas": (0.5, 0.9)}),
        ("sgd", "SGD", {"momentum": 0.9}, {"momentum": 0}),
    ],
)
def test_groups(name, peer, shared, own, provider):
    groups = {"*.bias": {"weight_decay": 0}, "head*": {"lr_factor": 3, **own}}
    optimizer = Optimizer(name, weight_decay=0.2, groups=groups)
    weights = leaves(stored(model := two_layers()))
    theirs = [
        {"params": [w], "weight_decay": 0 if "bias" in key else 0.2}
        | ({"lr": 3 * LR, **own} if "head" in key else {})
        for key, w in weights.items()
    ]
    settings = {"loss": "cross-entropy", "optimizer": optimizer, "lr": LR}
    trainer = Trainer(model, **settings, provider=provider, threads=1)
    reference = getattr(torch.optim, peer)(theirs, LR, **shared)
    follow(trainer, weights, classified(weights), classes_batch, reference)
    step = onnx_ops.train_step(model, **settings)
    assert_reached(step_file_weights(step, classes_batch), weights)


def test_an_included_teacher_stays_frozen():
    def loss(model):
        taught = graph.include(teacher, {"x": model["x"]}, prefix="teacher.")
        return ((model["y"] - taught["y"]) ** 2).mean()

    def terms(batch):
        taught = forward(leaves(stored(teacher)), batch["x"])[1]
        return F.mse_loss(forward(weights, batch["x"])[1], taught)

    weights, teacher = leaves(stored(model := two_layers())), two_layers(seed=20)
    trainer = Trainer(model, loss=loss, lr=LR, threads=1)
    follow(trainer, weights, terms, lambda index: {"x": noise(index, 6, 4)})


def test_a_batch_norm_that_runs_twice_moves_its_statistics_twice():
    def loss(model):
        other = model(x=graph.input("second", np.float32, ["batch", 4]))
        return ((model["y"] - other["y"] - 1) ** 2).mean() + (model["y"] ** 3).mean()

    def terms(batch):
        first, second = (
            F.batch_norm(batch[x] @ weights["w"], *map(weights.get, "mvsb"), True, 0.2)
            for x in ("x", "second")
        )
        return ((first - second - 1) ** 2).mean() + (first**3).mean()

    model = parse(
        """g (float[batch, 4] x) => (float[batch, 3] y) {
            h = MatMul(x, w)  y = BatchNormalization<momentum = 0.8>(h, s, b, m, v) }""",
        w=noise(0, 4, 3), s=noise(1, 3), b=noise(2, 3), m=noise(3, 3), v=noise(4, 3) ** 2 + 1,
    )  # fmt: skip
    weights = leaves(stored(model))
    weights |= {name: weights[name].detach() for name in "mv"}
    follow(
        Trainer(model, loss=loss, lr=LR, update_batch_norm=True, threads=1),
        weights,
        terms,
        lambda index: {"x": noise(index, 6, 4), "second": 2 * noise(index + 50, 6, 4) + 1},
        torch.optim.AdamW(map(weights.get, "wsb"), LR),
    )


def lion(direction, weight, slots, step):
    sign = op.Sign(0.9 * slots["m"] + 0.1 * direction)
    slots["m"] = 0.99 * slots["m"] + 0.01 * direction
    return sign


def trust_ratio(direction, weight, slots, step):
    return direction * op.Sqrt((weight * weight).sum() / (direction * direction).sum())


class ByFormula(torch.optim.Optimizer):
    """Lion, or Adam with a trust ratio for each weight, with decoupled decay."""

    def __init__(self, weights, name):
        super().__init__(weights, {})
        self.name, self.steps = name, 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for w in self.param_groups[0]["params"]:
            m, v = self.state[w].get("moments", (0, 0))
            if self.name == "lion":
                direction, m = (0.9 * m + 0.1 * w.grad).sign(), 0.99 * m + 0.01 * w.grad
            else:
                m, v = 0.9 * m + 0.1 * w.grad, 0.999 * v + 0.001 * w.grad**2
                direction = (
                    m / (1 - 0.9**self.steps) / ((v / (1 - 0.999**self.steps)).sqrt() + 1e-8)
                )
                direction *= w.norm() / direction.norm()
            self.state[w]["moments"] = m, v
            w.mul_(1 - LR * 0.1).sub_(LR * direction)


CHAINS = {
    "lion": [Transform("lion", lion, ("m",))],
    "lamb": [Transform.adam(), Transform("trust_ratio", trust_ratio)],
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_of_transforms_in_the_trainer_a_checkpoint_and_a_step_file(name, tmp_path):
    weights = leaves(stored(model := two_layers()))
    optimizer = Optimizer(CHAINS[name], weight_decay=0.1)
    settings = {"loss": "cross-entropy", "optimizer": optimizer, "lr": LR}
    whole, first, second = (Trainer(model, **settings, threads=1) for _ in range(3))
    follow(whole, weights, classified(weights), classes_batch, ByFormula(weights.values(), name))
    step = onnx_ops.train_step(model, **settings)
    assert_reached(step_file_weights(step, classes_batch), weights)

    for index in range(5):
        first.step(classes_batch(index))
    first.save_checkpoint(tmp_path / "checkpoint")
    second.load_checkpoint(tmp_path / "checkpoint")
    for index in range(5, STEPS):
        second.step(classes_batch(index))
    np.testing.assert_equal(second.weights(), whole.weights())
    with pytest.raises(onnx_ops.InputError, match="its optimizer is"):
        Trainer(model, loss="cross-entropy", threads=1).load_checkpoint(tmp_path / "checkpoint")
