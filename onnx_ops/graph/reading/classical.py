"""The preprocessing and linear operators of ai.onnx.ml, restated as onnxruntime computes them.

Their coefficients are attributes, so they pass a gradient on and have none of their own.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_ops.errors import GraphError
from onnx_ops.graph.builder import op
from onnx_ops.graph.nodes import Node, Tensor, constant
from onnx_ops.graph.shapes.tensor_info import Array, facts_of_data

ML_DOMAIN = "ai.onnx.ml"
# SOFTMAX_ZERO takes a score below this for an absent class.
_NEXT_TO_ZERO = 1e-7


def _numbers(node: Node, name: str) -> Array:
    value = node.attrs.get(name)
    return np.array(value if isinstance(value, list) else [], np.float32)


def _features(node: Node) -> Tensor:
    """The input in float32, which each of these operators returns."""
    if node.input.rank not in (1, 2):
        raise GraphError(f"its input must have one or two axes, not {node.input.rank}")
    return node.input.astype(np.float32)


def _scaler(node: Node) -> list[Tensor]:
    offset, scale = _numbers(node, "offset"), _numbers(node, "scale")
    if scale.size == 1:
        return [(node.input.astype(np.float32) - offset.item()) * scale.item()]
    return [(_features(node) - offset) * scale]


def _normalizer(node: Node) -> list[Tensor]:
    x, norm = _features(node), node.attr("norm")
    if norm == "MAX":  # the signed maximum, where scikit-learn takes the largest magnitude
        total = x.max(-1, keepdims=True)
    else:
        total = (abs(x) if norm == "L1" else x * x).sum(-1, keepdims=True)
    divisor = op.Where(op.Equal(total, 0), 1, total)
    return [x / (op.Sqrt(divisor) if norm == "L2" else divisor)]


def _imputer(node: Node) -> list[Tensor]:
    x, replaced = _features(node), node.attr("replaced_value_float")
    if not (fillers := _numbers(node, "imputed_value_floats")).size:
        raise GraphError("it imputes integers")
    missing = op.IsNaN(x) if np.isnan(replaced) else op.Equal(x, replaced)
    return [op.Where(missing, fillers, x)]


def _array_feature_extractor(node: Node) -> list[Tensor]:
    x, columns = node.operands
    return [op.Gather(x.unsqueeze(0) if x.rank == 1 else x, columns.reshape(-1), axis=-1)]


def _linear(node: Node, targets: int) -> Tensor:
    x, intercepts = _features(node), _numbers(node, "intercepts")
    scores = (x if x.rank == 2 else x.unsqueeze(0)) @ (
        _numbers(node, "coefficients").reshape(targets, -1).T
    )
    return scores + intercepts if intercepts.size == targets else scores


def _transformed(node: Node, scores: Tensor) -> Tensor:
    """A single column stays as it is under every transform but PROBIT."""
    match node.attr("post_transform"):
        case "PROBIT":
            raise GraphError("its post_transform PROBIT has no gradient rule")
        case name if name == "NONE" or scores.shape[1] == 1:
            return scores
        case "LOGISTIC":
            return op.Sigmoid(scores)
        case "SOFTMAX_ZERO":
            scores = op.Where(abs(scores) > _NEXT_TO_ZERO, scores, -np.inf)
    return op.Softmax(scores, axis=-1)


def _linear_regressor(node: Node) -> list[Tensor]:
    return [_transformed(node, _linear(node, node.attr("targets")))]


def _linear_classifier(node: Node) -> list[Tensor]:
    classes = _numbers(node, "intercepts").size
    scores = _linear(node, classes)
    names = node.attrs.get("classlabels_strings")
    results = _transformed(node, scores)
    if classes > 1:
        chosen = op.ArgMax(scores, axis=1, keepdims=0)
    else:
        chosen = (scores[:, 0] > 0).astype(np.int64)
        if node.attr("post_transform") == "LOGISTIC":
            results = op.Sigmoid(op.Concat(-scores, scores, axis=1))
        else:
            results = op.Concat(1 - scores, scores, axis=1)
    if not isinstance(names, list):
        return [op.Gather(constant(node.attrs["classlabels_ints"], np.int64), chosen), results]
    data = ir.StringTensor(np.array([name.encode() for name in names]))
    return [op.Gather(Tensor(facts_of_data(data), data=data), chosen), results]


CLASSICAL_OPERATORS: dict[tuple[str, str], Callable[[Node], list[Tensor]]] = {
    (ML_DOMAIN, "ArrayFeatureExtractor"): _array_feature_extractor,
    (ML_DOMAIN, "Imputer"): _imputer,
    (ML_DOMAIN, "LinearClassifier"): _linear_classifier,
    (ML_DOMAIN, "LinearRegressor"): _linear_regressor,
    (ML_DOMAIN, "Normalizer"): _normalizer,
    (ML_DOMAIN, "Scaler"): _scaler,
}
