"""Normalisations, and the groups of nodes that are streamlined before differentiation."""

import math

from onnx_ops.graph import op
from tests.rules.rows import built, row, stored, values

X = values(3, 4, 2, 3)
SCALE, BIAS, MEAN = (stored(values(4, seed=seed)) for seed in range(3))
VARIANCE = stored(values(4, low=0.5))
KERNEL = stored(values(4, 4, 1, 2, low=-1, high=1))


def layer_norm(x, scale, bias, axis=-1):
    centred = x - x.mean(axis, keepdims=True)
    return centred / op.Sqrt((centred**2).mean(axis, keepdims=True) + 1e-3) * scale + bias


def shared_conv(x, weight, scale):
    y = op.Conv(x, weight)
    return y * scale + y


ROWS = [
    row("LayerNormalization", X, stored(values(3)), stored(values(3, seed=1))),
    row("LayerNormalization", X, stored(values(2, 3)), axis=2, epsilon=0.1),
    row("LayerNormalization", X, stored(values(3)), stored(values(3, seed=1)), outputs=3),
    row("RMSNormalization", X, stored(values(3)), opset=23),
    row("RMSNormalization", X, stored(values(2, 3)), axis=-2, epsilon=0.1, opset=23),
    row("InstanceNormalization", X, SCALE, BIAS),
    row("InstanceNormalization", values(2, 4, 5), SCALE, BIAS, epsilon=0.1),
    row("GroupNormalization", X, SCALE, BIAS, num_groups=2, opset=21),
    *(row("BatchNormalization", x, SCALE, BIAS, MEAN, VARIANCE) for x in (X, values(3, 4))),
    row("BatchNormalization", X, SCALE, BIAS, MEAN, VARIANCE, opset=9, epsilon=0.1),
    row("BatchNormalization", X, SCALE, BIAS, MEAN, VARIANCE, training_mode=1, outputs=3),
    built(
        "conv-norm",
        lambda x, w, *rest: op.BatchNormalization(op.Conv(x, w), *rest),
        X,
        KERNEL,
        SCALE,
        BIAS,
        MEAN,
        VARIANCE,
    ),
    *(
        built(
            f"conv-affine-{shape}",
            lambda x, w, b, s, t: s * (op.Conv(x, w, b) + t) + s,
            X,
            KERNEL,
            BIAS,
            stored(values(*shape)),
            stored(values(*shape, seed=1)),
        )
        for shape in [(), (1,), (4, 1, 1), (1, 4, 1, 1), (2,), (3, 4, 1, 1), (1, 1, 1, 1, 1)]
    ),
    built("conv-read-twice", shared_conv, X, KERNEL, stored(values(1))),
    built("conv-squared", lambda x, w: (y := op.Conv(x, w)) * y, X, KERNEL),
    built("hard-swish", lambda x: x * op.Clip(x + 3, 0, 6) / 6, values(12, low=-5, high=5)),
    built("nearly-hard-swish", lambda x: x * op.Clip(x + 2, 0, 6) / 6, values(12, low=-5, high=5)),
    built("gelu", lambda x: x * (op.Erf(x / math.sqrt(2)) + 1) * 0.5, X),
    built("nearly-gelu", lambda x, y: y * (op.Erf(x / math.sqrt(2)) + 1) * 0.5, X, values(3)),
    built("relu-pool", lambda x: op.MaxPool(op.Relu(x), kernel_shape=[2, 2]), X),
    built("attention", lambda s, v: op.Softmax(s) @ v, values(2, 1, 3, 4), values(3, 4, 2)),
    built("attention-on-columns", lambda s, v: op.Softmax(s, axis=1) @ v, X, values(4, 3, 2)),
    built("scaled-product", lambda a, b: (a @ b) / 3 + 0.5 * (a @ b), X, values(3, 2)),
    built("swish", lambda x: op.Sigmoid(x) * x, X),
    built("layer-norm", layer_norm, X, stored(values(3)), stored(values(3, seed=1))),
    built(
        "layer-norm-on-channels",
        lambda *x: layer_norm(*x, axis=1),
        X,
        stored(values(3)),
        stored(values(3, seed=1)),
    ),
]
