"""Small models in ONNX's text syntax."""

import numpy as np
import onnx
import onnx.parser


def parse(text, opset=18, **weights):
    """Each keyword is a weight: an array, or a shape to fill with seeded noise."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>\n'
    model = onnx.parser.parse_model(header + text)
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        array = value if isinstance(value, np.ndarray) else noise(rng, value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def noise(rng, shape):
    return np.asarray(rng.standard_normal(shape), np.float32)


def network():
    return parse(
        """
        net (float[batch, 4] x) => (float[batch, 3] y) {
            a = MatMul(x, w1)
            b = Add(a, b1)
            hidden = Tanh(b)
            y = Gemm(hidden, w2, b2)
        }
        """,
        w1=(4, 50),
        b1=(50,),
        w2=(50, 3),
        b2=(3,),
    )


def decoder():
    """One layer, as onnxruntime-genai writes it: with the cache's last axis as a symbol."""
    text = """g (
        int64[batch, tokens] input_ids, int64[batch, total] attention_mask,
        float[batch, 1, past, width] "past_key_values.0.key",
        float[batch, 1, past, width] "past_key_values.0.value"
    ) => (
        float[batch, tokens, 32] logits,
        float[batch, 1, total, width] "present.0.key",
        float[batch, 1, total, width] "present.0.value"
    ) <int64[1] axes = {1}, int64 one = {1}> {
        counts = ReduceSum(attention_mask, axes)  ends = Sub(counts, one)  last = Cast<to = 6>(ends)
        shape = Shape(attention_mask)  size = Gather(shape, one)  length = Cast<to = 6>(size)
        embedded = Gather(table, input_ids)  packed = MatMul(embedded, qkv)
        logits, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
            (packed, "", "", "past_key_values.0.key", "past_key_values.0.value", last, length,
             cos, sin)
    }"""
    turns = noise(np.random.default_rng(1), (128, 8))
    return parse(text, table=(10, 4), qkv=(4, 64), cos=np.cos(turns), sin=np.sin(turns))


def scale_output(graph, name, factor):
    """Multiply an output of a graph or a function, in place."""
    for node in graph.node:
        node.output[:] = [f"{name}_true" if x == name else x for x in node.output]
        node.input[:] = [f"{name}_true" if x == name else x for x in node.input]
    value = onnx.numpy_helper.from_array(np.asarray(factor, np.float32))
    graph.node.append(onnx.helper.make_node("Constant", [], [f"{name}_factor"], value=value))
    graph.node.append(onnx.helper.make_node("Mul", [f"{name}_true", f"{name}_factor"], [name]))


def found(report, name, status):
    return [check for check in report.checks if (check.name, check.status) == (name, status)]


def assert_clean(report, *excused):
    checks = [check for check in report.checks if check.name not in excused]
    assert all(check.status == "passed" for check in checks), str(report)
