"""Bad input gets a short message with the file and the cause, exit status 2, and loses nothing."""

import errno
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_ops
from tests.validation.models import network, parse

COMMANDS = [
    "params bad.onnx",
    "validate bad.onnx",
    "grad bad.onnx -o out.onnx",
    "to-float32 bad.onnx -o out.onnx",
    "train-step bad.onnx --loss mse -o out.onnx",
    "train bad.onnx --data data.npz --loss mse -o out.onnx",
]
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def body(nodes, functions=""):
    return parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }} {functions}").SerializeToString()


def function(name, nodes):
    return f'<domain: "local", opset_import: ["" : 18, "local" : 1]> {name} (x) => (y) {{{nodes}}}'


def chain(levels, calls):
    """Each function calls the next one, `calls` times."""
    inner = "a = local.f{0}(x) y = local.f{0}(a)" if calls == 2 else "y = local.f{0}(x)"
    functions = [function(f"f{level}", inner.format(level + 1)) for level in range(levels)]
    return body("y = local.f0(x)", " ".join([*functions, function(f"f{levels}", "y = Neg(x)")]))


def nested_loops(levels):
    nodes = f"y{levels} = Neg(x{levels})"
    for n in reversed(range(levels)):
        signature = f"(int64 i{n}, bool c{n}, float[2] x{n + 1}) => (bool c{n}, float[2] y{n + 1})"
        nodes = f"y{n} = Loop<body = b {signature} {{ {nodes} }}>(trips, , x{n})"
    return body(f"trips = Constant<value_int=1>() x0 = Neg(x) {nodes} y = Neg(y0)")


def external(location, **keys):
    model = network()
    tensor = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, location, **keys)
    tensor.ClearField("raw_data")
    return model.SerializeToString()


def with_short_weight():
    model = network()
    model.graph.initializer[0].raw_data = b"1234"
    return model.SerializeToString()


BAD = {
    "the file is empty": b"",
    "cut off": network().SerializeToString()[:500],
    "Git LFS pointer": LFS,
    "not an ONNX model": b"<!doctype html><title>404</title>",
    "'absent.bin' is missing": external("absent.bin"),
    "'../data.bin' lies outside the model's folder": external("../data.bin"),
    "'data.bin' is cut off": external("data.bin", offset=400),
    "'w1' does not fit": with_short_weight(),
    "cycle: ": body("a = Add(x, y) y = Neg(a)"),
    "calls itself: f -> g -> f": body(
        "y = local.f(x)", function("f", "y = local.g(x)") + function("g", "y = local.f(x)")
    ),
    "Did you mean 'Relu'": body("y = Rellu(x)"),
    "Did you mean 'alpha'": body("y = Elu<alfa=1.0>(x)"),
    "must be FLOAT, not STRING": body('y = Elu<alpha="big">(x)'),
    "'blocksize' must be positive": body("y = DepthToSpace<blocksize=0>(x)"),
    "'to' is missing": body("y = Cast(x)"),
    "Did you mean 'hidden'": body("hidden = Neg(x) y = Neg(hiden)"),
    "nothing makes the output 'y'": body("z = Neg(x)"),
    "redeclared": body("y = Neg(x) y = Abs(x)"),
    "over 24 levels": chain(30, 1),
    "over 200,000 nodes": chain(22, 2),
    "loops nest over 5": nested_loops(6),
}


def assert_refused(outcome, *phrases):
    assert outcome.status == 2 and len(outcome.err.splitlines()) == 1, outcome
    assert all(phrase in outcome.err for phrase in phrases), outcome.err


@pytest.mark.parametrize("cause", BAD)
def test_bad_model(cli, cause):
    Path("bad.onnx").write_bytes(BAD[cause])
    Path("data.bin").write_bytes(bytes(800))
    Path("out.onnx").write_text("precious")
    np.savez("data.npz", x=np.ones((4, 2)))
    for command in COMMANDS:
        assert_refused(cli(*command.split()), "bad.onnx", cause)
    assert Path("out.onnx").read_text() == "precious"
    for reader in (onnx_ops.session, onnx_ops.gradient, onnx_ops.validate, onnx_ops.parameters):
        with pytest.raises(onnx_ops.InputError, match=r"bad\.onnx"):
            reader("bad.onnx")


@pytest.mark.parametrize(
    "content",
    [
        chain(23, 1),
        nested_loops(3),
        body("y = Neg(a) a = Tanh(x)"),
        body("y = Tanh(x) unused = local.Mystery(x)"),
    ],
    ids=["deep functions", "nested loops", "unsorted", "a foreign node off the path"],
)
def test_unusual_but_usable(cli, content):
    Path("odd.onnx").write_bytes(content)
    assert cli("grad", "odd.onnx", "--wrt", "x", "-o", "out.onnx").status == 0
    assert cli("validate", "out.onnx", "--strict").status == 0


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("params absent.onnx", "absent.onnx: cannot read it"),
        ("params .", "a folder"),
        ("grad model.onnx --wrt w11 -o out.onnx", "Did you mean 'w1'"),
        ("grad model.onnx --of Y -o out.onnx", "Did you mean 'y'"),
        ("grad model.onnx --blank 1 -o out.onnx", "without --loss"),
        ("grad model.onnx -o nowhere/out.onnx", "cannot write nowhere/out.onnx"),
        ("grad model.onnx -o .", "a folder"),
        ("grad model.onnx -o ./model.onnx", "would overwrite the input"),
        ("export warpct -o out.onnx", "Did you mean 'warpctc'"),
        ("export log_softmax --attr axs=1 -o out.onnx", "Did you mean 'axis'"),
        ("export log_softmax --attr axis -o out.onnx", "NAME=VALUE"),
        ("export log_softmax --dtype int8 -o out.onnx", "no type 'int8'"),
        ("validate model.onnx --dim batch=many", "whole number"),
        ("validate model.onnx --dim batch=1000000000", "are generated"),
        ("validate model.onnx --provider gpu", "no provider 'gpu'"),
        ("validate model.onnx --inputs model.onnx", "not an .npz file"),
        ("validate model.onnx --plugin absent.py", "absent.py: the plugin did not load"),
    ],
)
def test_bad_arguments(cli, command, cause):
    before = Path("model.onnx").read_bytes()
    assert_refused(cli(*command.split()), cause)
    assert Path("model.onnx").read_bytes() == before and not Path("out.onnx").exists()


def test_external_data_is_never_overwritten(cli):
    Path("out.onnx.data").write_bytes(bytes(800))
    Path("in.onnx").write_bytes(external("out.onnx.data"))
    for output in ("out.onnx", "out.onnx.data"):
        assert_refused(cli("grad", "in.onnx", "-o", output), "would overwrite the input")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_pickled_arrays_are_not_loaded(cli):
    np.savez("x.npz", x=np.array([Trap()]))
    assert_refused(cli("validate", "model.onnx", "--inputs", "x.npz"), "x.npz", "pickled")
    assert not Path("unpickled").exists()


def test_a_full_disk_keeps_the_old_file(cli, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("out.onnx").write_text("precious")
    monkeypatch.setattr(os, "fsync", full)
    assert_refused(cli("grad", "model.onnx", "-o", "out.onnx"), "out.onnx", "No space left")
    assert Path("out.onnx").read_text() == "precious"
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "out.onnx"]


@pytest.mark.parametrize("terminal", [False, True])
def test_names_print_as_text(cli, monkeypatch, terminal):
    model, name = network(), "[/red]\x1b[2J:smile:"
    model.graph.initializer[0].name = model.graph.node[0].input[1] = name
    model.graph.input[0].name = model.graph.node[0].input[0] = f"x{name}"
    onnx.save(model, "odd.onnx")
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    for command in ("params", "validate", "grad -o out.onnx"):
        outcome = cli(*command.split(), "odd.onnx")
        assert "[/red]\\x1b[2J:smile:" in outcome.out and "\x1b[2J" not in outcome.out
