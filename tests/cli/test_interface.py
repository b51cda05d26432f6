"""Public names and flags that must stay. `tests/released` holds the release's in full detail."""

import inspect

import pytest
import typer

import onnx_ops
from onnx_ops.cli import app

NAMES = {
    onnx_ops: "GradientError GraphError InputError Loss OnnxOpsError Optimizer ProviderError "
    "Schedule Trainer Transform append_decoder export_op gradient operator parameters save session "
    "to_float32 train_step validate vjp",
    onnx_ops.graph: "ModelLike ModelTensors Node Size Tensor arange as_tensor atomic_write build "
    "call cond "
    "constant fails_if full guarded include input load loop op reshape_like save scan vector "
    "weight while_loop zeros_like",
    onnx_ops.autodiff: "backward gradients lowering vjp wanted",
}
TRAINING = "model loss optimizer lr clip_norm wrt of schedule update_batch_norm"
PARAMETERS = {
    "Loss": "name layout blank logits_lengths class_axis ignore_index label_smoothing "
    "class_weights soft_labels delta smooth",
    "Optimizer": "name weight_decay momentum betas eps groups",
    "Schedule": "warmup_steps total_steps final_factor",
    "Trainer": f"{TRAINING} accumulate provider threads",
    "append_decoder": "model of beam_width blank layout logits_lengths class_axis",
    "export_op": "name inputs grad impl attrs",
    "gradient": "model of wrt loss",
    "operator": "function inputs outputs name autodiff",
    "parameters": "model",
    "save": "model path external_data",
    "session": "model provider threads",
    "to_float32": "model",
    "train_step": f"{TRAINING} part",
    "validate": "model inputs gradients provider dims cuda_kernels timeout",
    "vjp": "op_types domain broadcasts all_outputs like_input",
}
WRITE = "-o --output --provider"
LOSS = (
    f"{WRITE} --plugin --of --wrt --loss --layout --blank --logits-lengths --class-axis "
    "--ignore-index --label-smoothing --class-weights --soft-labels --delta --smooth"
)
UPDATE = "--optimizer --lr --weight-decay --momentum --clip-norm --warmup-steps --update-batch-norm"
UPDATE += " --group"
FLAGS = {
    "list": "--plugin",
    "export": f"{WRITE} --plugin --attr --dtype --without --rank --grad --impl",
    "params": "--plugin",
    "grad": LOSS,
    "validate": "--inputs --gradients --provider --dim --cuda-kernels --timeout --strict --json "
    "--plugin",
    "train-step": f"{LOSS} {UPDATE} --total-steps --update-output --initial-state",
    "train": f"{LOSS} {UPDATE} --data --eval-data --holdout --batch-size --epochs --steps "
    "--accumulate --seed --cosine --checkpoint --checkpoint-every --resume --plot --threads",
    "to-float32": WRITE,
}


@pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)
def test_names(module):
    assert set(NAMES[module].split()) <= set(module.__all__)
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(name):
    parameters = inspect.signature(getattr(onnx_ops, name)).parameters
    assert set(PARAMETERS[name].split()) <= set(parameters)


def test_flags():
    found = {
        name: {flag for option in command.params for flag in option.opts if flag.startswith("-")}
        for name, command in typer.main.get_command(app).commands.items()
    }
    for name, flags in FLAGS.items():
        assert set(flags.split()) <= found[name]
