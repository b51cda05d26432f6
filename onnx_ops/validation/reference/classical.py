"""Operators of ai.onnx.ml. onnx.reference lacks ZipMap, and rounds the others to float32."""

from typing import Any

import numpy as np

from onnx_ops.validation.reference.dense import sigmoid
from onnx_ops.validation.reference.kernels import Call, kernel

DOMAIN = "ai.onnx.ml"


def _listed(call: Call, *names: str) -> list[Any]:
    return next((x for name in names if isinstance(x := call.attrs.get(name), list) and x), [])


@kernel("Scaler", domain=DOMAIN)
def scaler(call: Call, x: Any) -> Any:
    return (x.astype(np.float64) - call.attrs["offset"]) * call.attrs["scale"]


@kernel("Imputer", domain=DOMAIN)
def imputer(call: Call, x: Any) -> Any:
    replaced = call.attrs["replaced_value_float" if x.dtype.kind == "f" else "replaced_value_int64"]
    fillers = np.array(_listed(call, "imputed_value_floats", "imputed_value_int64s"), x.dtype)
    return np.where(np.isnan(x) if np.isnan(replaced) else x == replaced, fillers, x)


@kernel("Normalizer", domain=DOMAIN)
def normalizer(call: Call, x: Any) -> Any:
    x = x.astype(np.float64)
    if call.attrs["norm"] == "MAX":
        norm = x.max(-1, keepdims=True)
    else:
        norm = np.linalg.norm(x, {"L1": 1, "L2": 2}[call.attrs["norm"]], axis=-1, keepdims=True)
    return x / np.where(norm == 0, 1, norm)


def _scores(call: Call, x: Any) -> Any:
    x = np.atleast_2d(x).astype(np.float64)
    products = x @ np.reshape(call.attrs["coefficients"], (-1, x.shape[1])).T
    return products + (_listed(call, "intercepts") or 0)


def _post_transform(call: Call, scores: Any) -> Any:
    if (name := call.attrs["post_transform"]) == "PROBIT":
        raise NotImplementedError("onnxruntime only approximates PROBIT")
    if name == "NONE" or scores.shape[1] == 1:
        return scores
    if name == "LOGISTIC":
        return sigmoid(scores)
    powers = np.exp(scores - scores.max(1, keepdims=True))
    powers = powers * (np.abs(scores) > 1e-7) if name == "SOFTMAX_ZERO" else powers
    return powers / powers.sum(1, keepdims=True)


@kernel("LinearRegressor", domain=DOMAIN)
def linear_regressor(call: Call, x: Any) -> Any:
    return _post_transform(call, _scores(call, x))


@kernel("LinearClassifier", domain=DOMAIN)
def linear_classifier(call: Call, x: Any) -> Any:
    scores, labels = _scores(call, x), _listed(call, "classlabels_strings", "classlabels_ints")
    dtype = object if _listed(call, "classlabels_strings") else np.int64
    if scores.shape[1] > 1:
        return np.array(labels, dtype)[scores.argmax(1)], _post_transform(call, scores)
    chosen = (scores[:, 0] > 0).astype(np.int64)
    is_logistic = call.attrs["post_transform"] == "LOGISTIC"
    positive = sigmoid(scores) if is_logistic else _post_transform(call, scores)
    return np.array(labels, dtype)[chosen], np.hstack([1 - positive, positive])


@kernel("ZipMap", domain=DOMAIN)
def zip_map(call: Call, x: Any) -> Any:
    labels = _listed(call, "classlabels_strings", "classlabels_int64s")
    # onnxruntime's maps are sorted by key.
    return [dict(sorted(zip(labels, row, strict=True))) for row in np.atleast_2d(x)]
