"""Writes this folder's files. Run it with onnx_ops 0.1 (commit 7abede4) on the path.

`model.onnx` has a tied embedding, merged LayerNorms and a grid. For each case there is a checkpoint
after two steps, and the model as 0.1 saved it then and after one more step.
"""

from pathlib import Path

import numpy as np
import onnx

import onnx_ops

CASES = {"all": None, "pattern": ["*.weight"], "embedding": ["e.weight"], "plain": ["w"]}
TEXT = """<ir_version: 8, opset_import: ["": 18], producer_name: "pytorch">
g (int64[N] x) => (float[N,6] y) {
    "b.weight" = Identity("a.weight")
    embedded = Gather("e.weight", x)
    first = LayerNormalization(embedded, "a.weight")
    mixed = MatMul(first, w)
    second = LayerNormalization(mixed, "b.weight")
    scores = MatMul(second, "onnx::MatMul_9")
    y = Add(scores, "/Constant_output_0")
}"""


def main(folder):
    rng = np.random.default_rng(0)
    table = rng.standard_normal((6, 4))
    values = {
        "e.weight": table,
        "onnx::MatMul_9": table.T,
        "a.weight": np.ones(4),
        "w": rng.standard_normal((4, 4)),
        "/Constant_output_0": [0.5, 1.5, 2.5] * 2,
    }
    model = onnx.parser.parse_model(TEXT)
    for name, value in values.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    onnx.save(model, folder / "model.onnx")
    batch = {"x": np.arange(6), "targets": np.eye(6, dtype=np.float32)}
    for case, wrt in CASES.items():
        trainer = onnx_ops.Trainer(folder / "model.onnx", loss="mse", lr=0.05, wrt=wrt, threads=1)
        trainer.step(batch)
        trainer.step(batch)
        trainer.save_checkpoint(folder / f"{case}.safetensors")
        trainer.save(folder / f"{case}_2.onnx")
        trainer.step(batch)
        trainer.save(folder / f"{case}_3.onnx")


if __name__ == "__main__":
    main(Path(__file__).parent)
