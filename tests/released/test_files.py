"""Checkpoints, step files and gradient files that a released onnx_ops wrote still work."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from safetensors import safe_open

import onnx_ops
from tests.released.runs import END, FILES, RUNS, STEP_FILES, STOP, batch, settings, state_after
from tests.training.models import plain_session, stored


def trainer_of(run):
    path, arguments = settings(run)
    return onnx_ops.Trainer(path, **arguments, threads=1)


def all_stored(graph):
    """Initializers and tensor attributes, also those of subgraphs."""
    yield from map(onnx.numpy_helper.to_array, graph.initializer)
    for attr in (attr for node in graph.node for attr in node.attribute):
        if attr.HasField("t"):
            yield onnx.numpy_helper.to_array(attr.t)
        yield from all_stored(attr.g)


def content(path):
    with safe_open(path, "numpy") as file:
        header = file.metadata() | {"trainer": json.loads(file.metadata()["trainer"])}
        return header, {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


@pytest.mark.parametrize("run", RUNS)
def test_a_checkpoint_resumes_to_the_weights_that_the_release_reached(run):
    trainer = trainer_of(run)
    assert trainer.load_checkpoint(FILES / f"{run}.safetensors") == {"run": run}
    for index in range(trainer.batches, END):
        trainer.step(batch(index))
    models = trainer.to_proto(), onnx.load(FILES / f"{run}.trained.onnx")
    for ours, theirs in zip(*(all_stored(model.graph) for model in models), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("run", RUNS)
def test_todays_checkpoint_holds_the_same_whatever_onnx_ir_prints(run, tmp_path, monkeypatch):
    for kind in (ir.Attr, ir.Shape, ir.SymbolicDim, ir.TensorType, ir.TypeAndShape, ir.DataType):
        for method in ("__str__", "__repr__"):
            monkeypatch.setattr(kind, method, lambda self: "another spelling")
    trainer = trainer_of(run)
    for index in range(STOP):
        trainer.step(batch(index))
    trainer.save_checkpoint(tmp_path / "today", {"run": run})
    header, arrays = content(tmp_path / "today")
    old_header, old_arrays = content(FILES / f"{run}.safetensors")
    assert old_header.pop("trainer").items() <= header.pop("trainer").items()
    assert (header, arrays.keys()) == (old_header, old_arrays.keys())
    for key, array in old_arrays.items():
        np.testing.assert_allclose(arrays[key], array, atol=1e-5, err_msg=key)


def interface(model):
    def described(values):
        return {
            x.name: (x.type.tensor_type.elem_type, len(x.type.tensor_type.shape.dim))
            for x in values
        }

    return described(model.graph.input), described(model.graph.output)


@pytest.mark.parametrize("run", STEP_FILES)
def test_todays_step_file_goes_on_from_the_state_of_a_released_one(run):
    path, arguments = settings(run)
    old, new = onnx.load(FILES / f"{run}.step.onnx"), onnx_ops.train_step(path, **arguments)
    assert interface(new) == interface(old)
    state = state_after(onnx_ops.session(old, threads=1), range(STOP))
    state = state_after(plain_session(new), range(STOP, END), state)
    for name, array in stored(onnx.load(FILES / f"{run}.trained.onnx")).items():
        np.testing.assert_allclose(state[f"state/weight/{name}"], array, atol=1e-5)


def test_a_released_gradient_file_has_todays_names_and_validates():
    old = onnx.load(FILES / "dense.gradient.onnx")
    assert interface(onnx_ops.gradient(FILES / "dense.onnx")) == interface(old)
    report = onnx_ops.validate(old)
    assert report.ok, report
    assert any(check.name == "gradients" and check.status == "passed" for check in report.checks)
