"""Models of a few nodes, whose first inputs are fed and whose others are stored."""

import numpy as np
from onnx import helper, numpy_helper

import onnx_ops
from tests.training.models import run

MICROSOFT = "com.microsoft"


def model_of(nodes, feeds, stored, outputs=("y",), opset=21):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    results = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items()]
    imports = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    graph = helper.make_graph(nodes, "g", inputs, results, tensors)
    return helper.make_model(graph, ir_version=10, opset_imports=imports)


def node(op_type, inputs, outputs="y", **attrs):
    domain, _, op_type = op_type.rpartition(".")
    names = [name.strip("-") for name in inputs.split()]
    return helper.make_node(op_type, names, outputs.split(), domain=domain and MICROSOFT, **attrs)


def gradients(model, feeds, wrt, cotangent):
    """The gradient file's results, once its output is known to be the model's."""
    results = run(onnx_ops.gradient(model, wrt=wrt), feeds | {"y_grad": cotangent})
    np.testing.assert_allclose(results["y"], run(model, feeds)["y"], rtol=1e-4, atol=1e-5)
    return results
