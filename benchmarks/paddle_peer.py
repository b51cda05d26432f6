"""PaddlePaddle's own kernels as a side of a benchmark.

Paddle 2.6 is the last that has them all, and needs NumPy 1. So it runs this file in an environment
of its own, which `make bench` puts in build/paddle, and does one call for each line that it reads.
"""

import os
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import numpy as np

ENVIRONMENT = Path(__file__).parents[1] / "build/paddle"
# By default its idle threads spin for 200 ms, on the cores of the side that is timed next.
SETTINGS = {"KMP_BLOCKTIME": "5", "GLOG_minloglevel": "2"}
# For each operator: Paddle's slots for our inputs, its outputs with the main one first, attributes.
OPERATORS = {
    "log_softmax": ({"X": "x"}, ["Out"], {"axis": -1}),
    "gru_unit": (
        {"Input": "input", "HiddenPrev": "hidden_prev", "Weight": "weight", "Bias": "bias"},
        ["Hidden", "Gate", "ResetHiddenPrev"],
        {"gate_activation": 1, "activation": 2},
    ),
    "sequence_unpad": ({"X": "x", "Length": "lengths"}, ["Out"], {}),
    "sequence_expand": ({"X": "x", "Y": "reference"}, ["Out"], {"ref_level": 0}),
    "warpctc": (
        {
            "Logits": "logits",
            "Label": "labels",
            "LogitsLength": "logits_lengths",
            "LabelLength": "label_lengths",
        },
        ["Loss", "WarpCTCGrad"],
        {"blank": 0},
    ),
}


def paddle_run(name, threads, inputs, cotangent):
    """A `Run` of the operator and its gradient. Its results are those of the first call."""
    if not (ENVIRONMENT / ".installed").exists():
        raise ImportError("Paddle is not installed")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "inputs.npz"), cotangent=cotangent, **inputs)
        worker = subprocess.Popen(
            [ENVIRONMENT / "bin/python", "-I", __file__, name, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=os.environ | SETTINGS | {"OMP_NUM_THREADS": str(threads)},
        )
        if not worker.stdout.read(1):
            raise RuntimeError(f"Paddle failed to run {name}")
        results = list(np.load(Path(folder, "results.npz")).values())

    def run():
        worker.stdin.write(b"\n")
        if not worker.stdout.read(1):
            raise RuntimeError(f"Paddle failed to run {name}")
        return results

    weakref.finalize(run, worker.communicate)  # it ends with its input
    return run


def _tensors(name, arrays):
    """The values and the offsets of each of Paddle's input slots."""
    if "labels" in arrays:
        arrays["labels"] = arrays["labels"].astype(np.int32)
    if "ref_offsets" in arrays:  # Paddle reads offsets only from a tensor that has them
        arrays["reference"] = np.zeros((arrays["ref_offsets"][-1], 1), np.float32)
    offsets = {"x": arrays.get("x_offsets"), "reference": arrays.get("ref_offsets")}
    return {slot: (arrays[ours], offsets.get(ours)) for slot, ours in OPERATORS[name][0].items()}


def _program(name, given, differentiated):
    """The operator and then its gradient operator. All tensors stay in the scope."""
    import paddle

    (slots, outputs, attrs), program = OPERATORS[name], paddle.static.Program()
    block = program.global_block()
    for slot, (values, offsets) in given.items():
        facts = {"shape": values.shape, "dtype": values.dtype, "lod_level": offsets is not None}
        block.create_var(name=slot, persistable=True, **facts)
    for slot in [*outputs, *(f"{slot}@GRAD" for slot in differentiated)]:
        block.create_var(name=slot, dtype="float32", persistable=True)
    reads, writes = ({slot: block.var(slot) for slot in names} for names in (slots, outputs))
    forward = block.append_op(type=name, inputs=reads, outputs=writes, attrs=attrs)
    unwanted = {f"{slot}@GRAD" for slot in slots if slot not in differentiated}
    for backward in paddle.base.core.get_grad_op_desc(forward.desc, unwanted, [])[0]:
        block.desc.append_op().copy_from(backward)
    block._sync_with_cpp()
    return program


def serve(name, folder):
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # what Paddle prints must not get into the replies
    import paddle

    paddle.enable_static()
    arrays, main = dict(np.load(Path(folder, "inputs.npz"))), OPERATORS[name][1][0]
    given = _tensors(name, arrays)
    differentiated = [s for s, (x, _) in given.items() if x.dtype.kind == "f" and s != "Y"]
    lengths = arrays.get("lengths")
    given[f"{main}@GRAD"] = (
        arrays["cotangent"],
        lengths if lengths is None else np.cumsum([0, *lengths]),
    )
    program, scope = _program(name, given, differentiated), paddle.static.global_scope()
    for slot, (values, offsets) in given.items():
        tensor = scope.var(slot).get_tensor()
        tensor.set(values, paddle.CPUPlace())
        if offsets is not None:
            tensor.set_lod([offsets.tolist()])
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(program, use_program_cache=True)
    wanted = [main, *(f"{slot}@GRAD" for slot in differentiated)]
    np.savez(Path(folder, "results.npz"), *(scope.find_var(x).get_tensor() for x in wanted))
    while replies.write(b"\n") and sys.stdin.buffer.read(1):
        executor.run(program, use_program_cache=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
