"""Run an ONNX graph node by node in PyTorch, so autograd gives an independent reference.

    reference = TorchGraph("model.onnx")
    grads = reference.gradients(feeds, "output_name", cotangent, reference.weights)

In float64 (the default) it is the oracle for every weight of a corpus model. In float32 it is
the "PyTorch eager on the same graph" baseline. It covers the corpus, not all of ONNX.
"""

import re
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional as F

Attrs = dict[str, Any]
Tensor = torch.Tensor

PLAIN = {
    "Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Pow": torch.pow, "Max": torch.maximum,
    "MatMul": torch.matmul, "Sqrt": torch.sqrt, "Erf": torch.erf, "Tanh": torch.tanh,
    "Relu": torch.relu, "Sigmoid": torch.sigmoid, "Clip": torch.clamp, "Where": torch.where,
    "IsNaN": torch.isnan, "And": torch.logical_and, "Identity": lambda x: x,
    "GreaterOrEqual": torch.ge, "LessOrEqual": torch.le,
}  # fmt: skip
NOT_WEIGHTS = {"BatchNormalization": (3, 4), "Resize": (1, 2), "Clip": (1, 2), "Pow": (1,)}


def padded(x: Tensor, a: Attrs, kernel: list[int], value: float = 0.0) -> tuple[Tensor, Any]:
    """The input and the symmetric padding that is left for the torch operator to apply."""
    rank = len(kernel)
    pads = a.get("pads", [0] * 2 * rank)
    if a.get("auto_pad") == b"SAME_UPPER":
        assert set(a.get("strides", [1])) == {1}
        pads = [(k - 1) // 2 for k in kernel] + [k // 2 for k in kernel]
    if pads[:rank] == pads[rank:]:
        return x, pads[:rank]
    return F.pad(x, [p for i in reversed(range(rank)) for p in pads[i::rank]], value=value), 0


def recurrent(kind: str, a: Attrs, x, w, r, b, lengths=None, h0=None, c0=None) -> Tensor:
    """The Y output of a forward or bidirectional LSTM, or GRU with linear_before_reset."""
    assert kind == "LSTM" or a["linear_before_reset"]
    steps, batch, _ = x.shape
    lengths = torch.full([batch], steps) if lengths is None else lengths
    directions = []
    for d in range(len(w)):
        zero = x.new_zeros(batch, a["hidden_size"])
        h, c = (zero if state is None else state[d] for state in (h0, c0))
        input_bias, hidden_bias = b[d].chunk(2)
        projected = (x @ w[d].T + input_bias).unbind()
        ys = [zero] * steps
        for t in reversed(range(steps)) if d else range(steps):
            live = (t < lengths)[:, None]
            recurrence = h @ r[d].T + hidden_bias
            if kind == "LSTM":
                i, o, f, g = (projected[t] + recurrence).chunk(4, 1)
                c = torch.where(live, f.sigmoid() * c + i.sigmoid() * g.tanh(), c)
                new = o.sigmoid() * c.tanh()
            else:
                (xz, xr, xn), (hz, hr, hn) = projected[t].chunk(3, 1), recurrence.chunk(3, 1)
                new = torch.lerp((xn + (xr + hr).sigmoid() * hn).tanh(), h, (xz + hz).sigmoid())
            h, ys[t] = torch.where(live, new, h), new * live
        directions.append(torch.stack(ys))
    return torch.stack(directions, 1)


def axes_of(a: Attrs, x: list[Tensor]) -> list[int]:
    given = x[1].reshape(-1).tolist() if len(x) > 1 else None
    return a.get("axes", given)


class TorchGraph:
    def __init__(self, path: str, dtype: torch.dtype = torch.float64) -> None:
        self.dtype = dtype
        graph = onnx.load(path).graph
        self.first_output = graph.output[0].name
        tensors = {t.name: t for t in graph.initializer}
        weights_are_constants = not tensors
        self.nodes = []
        for node in graph.node:
            attrs = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            if node.op_type == "Constant":
                tensors[node.output[0]] = attrs["value"]
            else:
                self.nodes.append((node.op_type, list(node.input), list(node.output), attrs))
        self.values = {k: self.tensor(numpy_helper.to_array(t)) for k, t in tensors.items()}
        stored = set(tensors) if weights_are_constants else {t.name for t in graph.initializer}
        stored -= {
            ins[i] for op, ins, *_ in self.nodes for i in NOT_WEIGHTS.get(op, ()) if i < len(ins)
        }
        self.weights = [
            name
            for name in dict.fromkeys(name for _, ins, *_ in self.nodes for name in ins)
            if name in stored
            and self.values[name].is_floating_point()
            and (self.values[name].numel() > 1 or re.search(r"\.[wb]_\d$", name))
        ]

    def tensor(self, array: np.ndarray) -> Tensor:
        value = torch.from_numpy(np.array(array))
        return value.to(self.dtype) if value.is_floating_point() else value

    def run(self, feeds: dict[str, np.ndarray]) -> dict[str, Tensor]:
        """Every value of the graph, by name."""
        values = self.values | {name: self.tensor(array) for name, array in feeds.items()}
        for op, inputs, outputs, attrs in self.nodes:
            result = self.node(op, [values[n] if n else None for n in inputs], attrs, len(outputs))
            values.update(
                zip(outputs, result if isinstance(result, tuple) else (result,), strict=False)
            )
        return values

    def output(self, feeds: dict[str, np.ndarray]) -> Tensor:
        return self.run(feeds)[self.first_output]

    def gradients(
        self, feeds: dict[str, np.ndarray], output: str, cotangent: np.ndarray, names: list[str]
    ) -> dict[str, np.ndarray]:
        leaves = [self.values[name].requires_grad_() for name in names]
        grads = torch.autograd.grad(self.run(feeds)[output], leaves, self.tensor(cotangent))
        return {name: grad.numpy() for name, grad in zip(names, grads, strict=False)}

    def node(self, op: str, x: list[Any], a: Attrs, outputs: int) -> Any:
        if op in PLAIN:
            return PLAIN[op](*x)
        epsilon = a.get("epsilon", 1e-5)
        match op:
            case "Div":
                return torch.div(*x, rounding_mode=None if x[0].is_floating_point() else "trunc")
            case "Gemm":
                assert a.get("alpha", 1) == a.get("beta", 1) == 1 and not a.get("transA")
                return F.linear(x[0], x[1] if a.get("transB") else x[1].T, *x[2:])
            case "Conv":
                image, pads = padded(x[0], a, list(x[1].shape[2:]))
                conv = F.conv1d if image.ndim == 3 else F.conv2d
                options = a.get("strides", 1), pads, a.get("dilations", 1), a.get("group", 1)
                return conv(image, x[1], x[2] if len(x) > 2 else None, *options)
            case "ConvTranspose":
                options = a["strides"], a["pads"][:2], a.get("output_padding", 0)
                return F.conv_transpose2d(x[0], x[1], x[2] if len(x) > 2 else None, *options)
            case "MaxPool":
                image, pads = padded(x[0], a, a["kernel_shape"], -np.inf)
                return F.max_pool2d(image, a["kernel_shape"], a["strides"], pads)
            case "AveragePool":
                assert not any(a.get("pads", ()))
                return F.avg_pool2d(x[0], a["kernel_shape"], a["strides"])
            case "GlobalAveragePool":
                return x[0].mean((2, 3), True)
            case "BatchNormalization":
                return F.batch_norm(x[0], x[3], x[4], x[1], x[2], eps=epsilon)
            case "InstanceNormalization":
                return F.instance_norm(x[0], weight=x[1], bias=x[2], eps=epsilon)
            case "GroupNormalization":
                return F.group_norm(x[0], a["num_groups"], x[1], x[2], epsilon)
            case "LayerNormalization":
                return F.layer_norm(x[0], x[1].shape, x[1], x[2], epsilon)
            case "HardSigmoid":
                return (a.get("alpha", 0.2) * x[0] + a.get("beta", 0.5)).clamp(0, 1)
            case "Gelu":
                return F.gelu(x[0], approximate=a.get("approximate", b"none").decode())
            case "Softmax" | "LogSoftmax":
                assert a.get("axis", -1) in (-1, x[0].ndim - 1)
                return x[0].softmax(-1) if op == "Softmax" else x[0].log_softmax(-1)
            case "Attention":
                return F.scaled_dot_product_attention(*x[:3], scale=a.get("scale"))
            case "LSTM" | "GRU":
                return recurrent(op, a, *x)
            case "Resize":
                mode = {b"nearest": "nearest", b"linear": "bilinear", b"cubic": "bicubic"}[
                    a["mode"]
                ]
                if len(x) > 3:
                    return F.interpolate(x[0], x[3][-2:].tolist(), mode=mode)
                return F.interpolate(x[0], scale_factor=x[2][2:].tolist(), mode=mode)
            case "ReduceMean":
                return x[0].mean(axes_of(a, x), bool(a.get("keepdims", 1)))
            case "ReduceProd":
                return x[0].prod().reshape([1] * a.get("keepdims", 1))
            case "Shape":
                return torch.tensor(x[0].shape[a.get("start") : a.get("end")])
            case "Cast":
                return x[0].to(
                    {1: self.dtype, 6: torch.int32, 7: torch.int64, 9: torch.bool}[a["to"]]
                )
            case "ConstantOfShape":
                return self.tensor(np.full(x[0].tolist(), numpy_helper.to_array(a["value"])[0]))
            case "Range":
                return torch.arange(*(bound.item() for bound in x))
            case "Concat":
                return torch.cat(x, a["axis"])
            case "Split":
                axis = a.get("axis", 0)
                return x[0].split(x[1].tolist(), axis) if len(x) > 1 else x[0].chunk(outputs, axis)
            case "Transpose":
                return x[0].permute(a["perm"])
            case "Flatten":
                return x[0].reshape(int(np.prod(x[0].shape[: a.get("axis", 1)])), -1)
            case "Reshape":
                return x[0].reshape([size or x[0].shape[i] for i, size in enumerate(x[1].tolist())])
            case "Expand":
                return x[0].expand(torch.broadcast_shapes(x[0].shape, x[1].tolist()))
            case "Squeeze":
                return x[0].squeeze(axes_of(a, x)) if axes_of(a, x) else x[0].squeeze()
            case "Unsqueeze":
                return x[0].reshape(
                    np.expand_dims(np.broadcast_to(0, x[0].shape), axes_of(a, x)).shape
                )
            case "Gather":
                axis = a.get("axis", 0) % x[0].ndim
                rows = x[0].index_select(axis, x[1].reshape(-1) % x[0].shape[axis])
                return rows.reshape(x[0].shape[:axis] + x[1].shape + x[0].shape[axis + 1 :])
            case "GatherND":
                return x[0][x[1].unbind(-1)]
            case "ScatterElements":
                return x[0].scatter(a.get("axis", 0), x[1], x[2])
            case "TopK":
                return tuple(x[0].topk(x[1].item(), a.get("axis", -1)))
            case "Slice":
                index = [slice(None)] * x[0].ndim
                for i, (start, end) in enumerate(zip(x[1].tolist(), x[2].tolist(), strict=False)):
                    step = int(x[4][i]) if len(x) > 4 else 1
                    index[int(x[3][i]) if len(x) > 3 else i] = slice(
                        start, max(-(2**31), min(end, 2**31)), step
                    )
                return x[0][tuple(index)]
        raise NotImplementedError(op)
