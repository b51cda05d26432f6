"""The fused operators that onnxruntime's optimiser leaves in published files."""

from typing import Any

import numpy as np

from onnx_ops.validation.reference.dense import gelu, sigmoid, standardise
from onnx_ops.validation.reference.kernels import Call, kernel

DOMAIN = "com.microsoft"


@kernel("Gelu", "BiasGelu", "FastGelu", domain=DOMAIN)
def bias_gelu(call: Call, x: Any, bias: Any = None) -> Any:
    shifted = x if bias is None else x + bias
    return gelu(shifted.astype(np.float64), "tanh" if call.op_type == "FastGelu" else "none")


@kernel("QuickGelu", domain=DOMAIN)
def quick_gelu(call: Call, x: Any) -> Any:
    return x * sigmoid(call.attrs.get("alpha", 1.702) * x)


@kernel("FusedMatMul", domain=DOMAIN)
def fused_matmul(call: Call, a: Any, b: Any) -> Any:
    def arranged(x: Any, side: str) -> Any:
        x = np.moveaxis(x, 0, -2) if call.attrs.get(f"transBatch{side}") else x
        return x.swapaxes(-1, -2) if call.attrs.get(f"trans{side}") and x.ndim > 1 else x

    return call.attrs.get("alpha", 1.0) * (arranged(a, "A") @ arranged(b, "B"))


@kernel("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_layer_norm(call: Call, x: Any, skip: Any, scale: Any, *rest: Any) -> Any:
    centre = call.op_type == "SkipLayerNormalization"
    beta, bias, *_ = (*rest, None, None) if centre else (None, *rest, None)
    total = x + skip if bias is None else x + skip + bias
    unit, mean, inverse = standardise(total, (-1,), call.attrs.get("epsilon", 1e-12), centre)
    y = unit * scale if beta is None else unit * scale + beta
    return y, mean + 0 * inverse, inverse, total
