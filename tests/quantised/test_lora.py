"""Which layers LoRA takes, what trains beside it, and what it refuses."""

import numpy as np
import onnx
import pytest

import onnx_ops
from onnx_ops import InputError, LoRA, Trainer
from tests.quantised.converted import KERNELS, network
from tests.quantised.test_converted_files import BATCH, loss_of, trained
from tests.training.models import noise, parse, run, stored


def adapted(trainer):
    return {name.removesuffix(".lora_A") for name in trainer.weights() if name.endswith("_A")}


@pytest.mark.parametrize(
    ("on", "weights"),
    [("first", {"first"}), ("*kernel", {"kernel", "grouped_kernel"}), (["head", "middle"], None)],
)
def test_on_takes_weights_and_nodes(on, weights):
    assert adapted(trained(network(), 0, lora=LoRA(2, on=on))) == (weights or {"last", "second"})


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (LoRA(on=["first", "query"]), "no layer matches the LoRA pattern 'query'"),
        (LoRA(on="grouped_"), r"Did you mean '\*grouped_\*'"),
        (LoRA(9, on="last"), "'last' has 32 inputs and 8 outputs, too few for the rank 9"),
        (LoRA(64), "too few for the rank 64"),
        (8, "must be a `LoRA`"),
    ],
)
def test_what_does_not_fit_the_model_is_refused(lora, message):
    with pytest.raises(InputError, match=message):
        trained(network(), 0, lora=lora)


@pytest.mark.parametrize(
    "option", [{"rank": 0}, {"rank": 2.5}, {"alpha": 0}, {"dropout": 1}, {"on": []}, {"on": 3}]
)
def test_bad_options_are_refused(option):
    with pytest.raises(InputError, match=next(iter(option))):
        LoRA(**option)


def test_by_default_small_layers_are_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="LoRA leaves out a layer, and so are 2 more"):
        assert adapted(trained(network(), 0, lora=LoRA(16))) == {"first", "second"}


@pytest.mark.parametrize("form", ["float32", "4 bits", "float16"])
def test_weights_in_wrt_train_in_full_beside_the_adapters(converted, form, tmp_path):
    trainer = trained(path := converted(form), lora=LoRA(2), wrt="last*")
    assert len(adapted(trainer)) == len(KERNELS) - 1
    assert {"last", "last_bias"} < set(trainer.weights())
    reached = trainer.evaluate(BATCH)["loss"]
    assert loss_of(trainer.to_proto()) == pytest.approx(reached, rel=0.01)
    base = trainer.save_adapter(tmp_path / "a.onnx_adapter")
    assert not np.array_equal(stored(onnx.load(base))["last"], stored(onnx.load(path))["last"])


def test_dropout_acts_on_the_adapters_and_only_in_steps():
    trainer = trained(network(), 0, lora=LoRA(4, dropout=0.5))
    assert trainer.step(BATCH) == pytest.approx(loss_of(network()))
    trainer.set_weights({name: noise(1, *x.shape) / 9 for name, x in trainer.weights().items()})
    trainer.lr = 0
    assert len({trainer.step(BATCH) for _ in range(3)}) == 3
    assert trainer.evaluate(BATCH)["loss"] == pytest.approx(loss_of(trainer.to_proto()), rel=1e-5)


def test_a_checkpoint_resumes_exactly_and_only_with_the_same_lora(converted, tmp_path):
    path, checkpoint = converted("4 bits"), tmp_path / "checkpoint"
    trained(path, 3, lora=LoRA(4)).save_checkpoint(checkpoint)
    (resumed := trained(path, 0, lora=LoRA(4, seed=1))).load_checkpoint(checkpoint)
    resumed.step(BATCH)
    np.testing.assert_equal(resumed.weights(), trained(path, 4, lora=LoRA(4)).weights())
    for options, message in [
        ({"lora": LoRA(4, alpha=8)}, "rank 4 and alpha 16.0, and the Trainer has .* alpha 8.0"),
        ({"wrt": "last"}, "the Trainer has no LoRA"),
        ({"lora": LoRA(4, on="last")}, "lora_"),
    ]:
        with pytest.raises(InputError, match=message):
            trained(path, 0, **options).load_checkpoint(checkpoint)


def test_an_adapter_that_does_not_belong_is_refused(converted, tmp_path):
    path, file = converted("4 bits"), tmp_path / "a.onnx_adapter"
    trained(path, 1, lora=LoRA(4)).save_adapter(file)
    for model, lora, message in [
        (converted("8 bits"), LoRA(4), "an adapter of another model"),
        (path, LoRA(2), "its rank is 4, not 2"),
        (path, LoRA(4, on="last"), "Use the same `on`"),
    ]:
        with pytest.raises(InputError, match=message):
            trained(model, 0, lora=lora).load_adapter(file)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match="damaged"):
        trained(path, 0, lora=LoRA(4)).load_adapter(file)
    with pytest.raises(InputError, match="there is no adapter"):
        trained(network(), 0).save_adapter(file)


@pytest.mark.parametrize("form", ["4 bits", "dynamic", "QDQ"])
def test_a_tuned_quantised_file_can_be_tuned_again(converted, form):
    once = trained(converted(form), 5, lora=LoRA(4)).to_proto()
    again = trained(once, 15, lora=LoRA(2))
    assert len(adapted(again)) == len(KERNELS)
    assert (reached := again.evaluate(BATCH)["loss"]) < loss_of(once) / 2
    assert loss_of(again.to_proto()) == pytest.approx(reached, rel=1e-4)


def test_a_weight_that_something_else_reads_keeps_its_value():
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        a = MatMul(x, w)
        b = ReduceMax(w)
        y = Add(a, b)
    }"""
    batch = {"x": noise(1, 8, 4), "targets": noise(2, 8, 4)}
    trainer = Trainer(parse(text, 18, w=noise(0, 4, 4)), loss="mse", lora=LoRA(2), lr=0.1)
    before = trainer.step(batch)
    y = run(saved := trainer.to_proto(), {"x": batch["x"]})["y"]
    assert (reached := trainer.evaluate(batch)["loss"]) != before
    assert np.mean((y - batch["targets"]) ** 2) == pytest.approx(reached, rel=1e-5)
    np.testing.assert_array_equal(stored(saved)["w"], noise(0, 4, 4))


def test_a_step_file_makes_the_trainers_steps(converted):
    options = {"loss": "cross-entropy", "lora": LoRA(4), "lr": 0.01}
    step, state = onnx_ops.train_step(converted("dynamic"), **options), {}
    trainer = Trainer(converted("dynamic"), **options)
    for _ in range(3):
        results = run(step, BATCH | state)
        state = {
            k.replace("next/", "state/"): x for k, x in results.items() if k.startswith("next/")
        }
        assert results["loss"] == pytest.approx(trainer.step(BATCH), rel=1e-3)
