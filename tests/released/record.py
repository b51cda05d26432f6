"""Write `files/` with a released onnx_ops. The committed ones are from commit 7abede4.

    mkdir old && git archive 7abede4 onnx_ops | tar -x -C old
    PYTHONPATH=old:. python -P -m tests.released.record

Never write them with newer code to make a test pass: users hold files like these.
"""

import json

import numpy as np
import onnx
from onnx import numpy_helper

import onnx_ops
from tests.released.interface import describe
from tests.released.runs import END, FILES, RUNS, STEP_FILES, STOP, batch, settings

HEAD = '<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]> g (float[batch, 4] x) => '
MODELS = {
    "dense": """(float[batch, 3] y) {
        a = Gemm(x, w1, b)  h = Tanh(a)  y = MatMul(h, w2)
    }""",
    "normalised": """(float[batch, 3] y) {
        a = MatMul(x, w1)
        n = BatchNormalization<momentum = 0.8>(a, scale, b, mean, variance)
        h = Tanh(n)  y = MatMul(h, w2)
    }""",
    # Every kind of attribute that onnxruntime runs, Constant nodes of each form, and subgraphs.
    "attributes": """(float[batch, 3] y, float[batch, 4] scaled, int64 code, bool has) {
        shift = Constant<value = float[4] {0.1, -0.2, 0.3, 0.4}>()
        gain = Constant<value_float = 1.1>()
        gains = Constant<value_floats = [1.0, 0.5, 1e-7, 2.5]>()
        count = Constant<value_int = 2>()
        axes = Constant<value_ints = [0]>()
        words = Constant<value_strings = ["it's", "b"]>()
        word = Constant<value_string = "a">()
        code = ai.onnx.ml.LabelEncoder<keys_strings = ["é"], values_int64s = [1]>(word)
        a = Gemm<alpha = 0.3, transB = 1>(x, w1, shift)
        leaky = LeakyRelu<alpha = 0.01>(a)
        turned = Transpose<perm = [1, 0]>(leaky)
        back = Einsum<equation = "ij->ji">(turned)
        h = Loop(count, , back) <body = body (int64 i, bool c, float[batch, 4] s) =>
            (bool going, float[batch, 4] next) {
            going = Identity(c)
            inner = Constant<value = float[4] {0.9, 1.2, -0.7, 0.8}>()
            product = Mul(s, inner)
            next = If(c) <
                then_branch = yes () => (float[batch, 4] t) { t = Elu<alpha = 0.7>(product) },
                else_branch = no () => (float[batch, 4] e) { e = Neg(product) }>
        }>
        more = Mul(h, gain)  most = Mul(more, gains)  y = MatMul(most, w2)
        scaled = ai.onnx.ml.Scaler<offset = [0.5], scale = [2.0]>(x)
        nothing = Optional<type: type_proto = float[n, 2]>()
        has = OptionalHasElement(nothing)
    }""",
}


def model_of(text):
    model, rng = onnx.parser.parse_model(HEAD + text), np.random.default_rng(0)
    read = {name for node in model.graph.node for name in node.input}
    shapes = {"w1": (4, 4), "w2": (4, 3), "b": 4, "scale": 4, "mean": 4, "variance": 4}
    for name, shape in shapes.items():
        if name in read:
            values = rng.uniform(0.5 if name == "variance" else -1, 1, shape).astype(np.float32)
            model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def record_run(run):
    path, arguments = settings(run)
    trainer = onnx_ops.Trainer(path, **arguments, threads=1)
    for index in range(END):
        if index == STOP:
            trainer.save_checkpoint(FILES / f"{run}.safetensors", {"run": run})
        trainer.step(batch(index))
    trainer.save(FILES / f"{run}.trained.onnx")
    if run in STEP_FILES:
        onnx.save(onnx_ops.train_step(path, **arguments), FILES / f"{run}.step.onnx")


def write_interface():
    """One entry a line."""
    parts = (
        f'"{part}": {{\n' + ",\n".join(json.dumps({k: v})[1:-1] for k, v in entries.items()) + "\n}"
        for part, entries in describe().items()
    )
    (FILES / "interface.json").write_text("{" + ",\n".join(parts) + "}\n")


if __name__ == "__main__":
    FILES.mkdir(exist_ok=True)
    write_interface()
    for name, text in MODELS.items():
        onnx.save(model_of(text), FILES / f"{name}.onnx")
    for run in RUNS:
        record_run(run)
    onnx.save(onnx_ops.gradient(FILES / "dense.onnx"), FILES / "dense.gradient.onnx")
