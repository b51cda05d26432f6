import warnings

import numpy as np
import pytest

import onnx_ops
from onnx_ops import InputError
from tests.training.models import classifier, noise, parse, run

F = np.float32


def test_settings_statistics_masks_and_literals_are_left_out():
    model = parse(
        """g (float[N,2,4,4] x) => (float[N,2,4,4] y) {
            c = Conv(x, k)
            n = BatchNormalization(c, s, t, a, b)
            r = Resize(n, , factors)
            q = QuantizeLinear(r, step)
            d = DequantizeLinear(q, step)
            p = Pow(d, powers)
            masked = Add(p, future)
            causal = Mul(masked, triangle)
            centred = Sub(causal, pixel_mean)
            halved = Mul(centred, half)
            y = Add(halved, position)
        }""",
        k=noise(0, 2, 2, 1, 1),
        s=np.ones(2, F),
        t=np.zeros(2, F),
        a=noise(1, 2),
        b=np.ones(2, F),
        factors=np.ones(4, F),
        step=F(0.1),
        powers=noise(2, 4),
        future=np.triu(np.full((4, 4), -np.inf, F), 1),
        triangle=np.tril(np.ones((4, 4), F)),
        pixel_mean=noise(3, 2, 1, 1),
        half=F(0.5),
        position=noise(4, 4, 4),
        unused=noise(5, 3),
    )
    expected = {"k": (2, 2, 1, 1), "s": (2,), "t": (2,), "position": (4, 4)}
    assert onnx_ops.parameters(model) == expected


@pytest.mark.parametrize(
    ("state", "learnt"), [(np.zeros((1, 1, 2), F), []), (noise(0, 1, 1, 2), ["h"])]
)
def test_only_a_zero_initial_state_is_left_out(state, learnt):
    text = "g (float[T,1,3] x) => (float[T,1,1,2] y) { y = RNN<hidden_size=2>(x, W, R, , , h) }"
    model = parse(text, W=noise(1, 1, 2, 3), R=noise(2, 1, 2, 2), h=state)
    assert list(onnx_ops.parameters(model)) == ["W", "R", *learnt]


def test_weights_in_branches_and_functions_are_found():
    model = parse(
        """g (float[N,2] x, bool c) => (float[N,2] y) {
            once = local.dense(x, tied)
            twice = local.dense(once, tied)
            y = If(c) <
                then_branch = a () => (float[N,2] u) <float[2] w = {1.5, 2}> { u = Mul(twice, w) },
                else_branch = b () => (float[N,2] v) <float[2] w = {3, 4.5}> { v = Add(twice, w) }
            >
        }
        <domain: "local", opset_import: ["": 18]>
        dense (a, b) => (c) { c = MatMul(a, b) }""",
        tied=noise(0, 2, 2),
    )
    model.opset_import.add(domain="local", version=1)
    assert list(onnx_ops.parameters(model)) == ["tied", "w", "w#2"]


def test_a_model_that_returns_class_ids_has_weights():
    text = "g (float[N,2] x) => (int64[N,1] y) { z = MatMul(x, w) y = ArgMax<axis=1>(z) }"
    assert list(onnx_ops.parameters(parse(text, w=noise(0, 2, 3)))) == ["w"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_pytorch_scalars_are_weights_and_its_literals_are_not(tmp_path, dynamo):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = torch.nn.Parameter(torch.tensor(0.7))
            self.head = torch.nn.Linear(3, 1)
            self.register_buffer("mean", torch.rand(3))

        def forward(self, x):
            return self.head((x - self.mean) * torch.tensor([0.1, 0.2, 0.4])) * self.temperature + 3

    torch.onnx.export(Net().eval(), (torch.ones(2, 3),), tmp_path / "m.onnx", dynamo=dynamo)
    found = onnx_ops.parameters(tmp_path / "m.onnx")
    assert set(found) == {"temperature", "head.weight", "head.bias"}


def gradient_names(model, wrt):
    outputs = onnx_ops.gradient(model, wrt=wrt).graph.output
    return [
        output.name.removesuffix("_grad") for output in outputs if output.name.endswith("_grad")
    ]


@pytest.fixture
def layers():
    return parse(
        """g (float[N,2] x) => (float[N,2] y, float[N,2] other) {
            "bn.out" = BatchNormalization(x, "bn.w", "bn.b", "bn.m", "bn.v")
            scaled = Mul("bn.out", "w[0]")
            shifted = Add(scaled, w0)
            y = Reshape(shifted, "bn.shape")
            other = Mul(x, aside)
        }""",
        **{
            name: abs(noise(0, 2))
            for name in ["bn.w", "bn.b", "bn.m", "bn.v", "w[0]", "w0", "aside"]
        },
        **{"bn.shape": np.array([-1, 2])},
    )


@pytest.mark.parametrize(
    ("wrt", "expected"),
    [
        ("bn.*", ["bn.w", "bn.b"]),
        (["w[0]"], ["w[0]"]),
        (["w[01]"], ["w0"]),
        (["x", "bn.m", "x"], ["x", "bn.m"]),
        (["s*ed"], ["scaled", "shifted"]),
    ],
)
def test_patterns(layers, wrt, expected):
    assert gradient_names(layers, wrt) == expected


@pytest.mark.parametrize(
    ("wrt", "message"),
    [(["asid"], "Did you mean 'aside'"), (["bn.shape"], "holds int64"), ([], "is empty")],
)
def test_bad_patterns(layers, wrt, message):
    with pytest.raises(InputError, match=message):
        onnx_ops.gradient(layers, wrt=wrt)


def test_a_named_tensor_that_no_gradient_reaches_is_reported(layers):
    with pytest.warns(UserWarning, match="no gradient reaches 'aside'"):
        model = onnx_ops.gradient(layers, wrt=["aside", "w0"])
    assert not run(model, {"x": noise(0, 3, 2), "y_grad": noise(1, 3, 2)})["aside_grad"].any()
    with warnings.catch_warnings(action="error"):
        onnx_ops.gradient(layers, "other", ["aside"])


def test_gradient_keeps_the_metadata_and_leaves_the_model_alone():
    model = classifier()
    model.metadata_props.add(key="character", value="a\n\u3000")
    before = model.SerializeToString()
    metadata = {entry.key: entry.value for entry in onnx_ops.gradient(model).metadata_props}
    assert metadata["character"] == "a\n\u3000"
    assert model.SerializeToString() == before
