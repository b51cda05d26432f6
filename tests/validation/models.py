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


def assert_clean(report):
    assert all(check.status == "passed" for check in report.checks), str(report)
