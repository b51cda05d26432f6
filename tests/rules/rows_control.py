"""Branches, loops, local functions and sequences."""

import numpy as np

from onnx_ops.graph import as_tensor, call, cond, loop, op, scan, while_loop
from tests.rules.rows import built, parsed, sized, stored, values

X, WEIGHT = values(4, 3), stored(values(3, 3, low=-1, high=1))
HEADER = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'


def branch(flag, x, w):
    return cond(flag, lambda: [op.Tanh(x @ w), x], lambda: [x * x, w])


def recurrence(x, w, **attrs):
    def step(h, row):
        h = op.Tanh(h @ w + row)
        return h, h * row

    return scan(step, [x[0]], [x], **attrs)


def across_columns(x, w):
    def step(count, total, column, row):
        return count + 1, op.Sin(total + column.sum() * row), column * total[0]

    attrs = {"scan_input_axes": [1, 0], "scan_input_directions": [1, 0], "scan_output_axes": [-1]}
    return scan(step, [as_tensor(0), w[0]], [x, w], **attrs)[1:]


def repeat(count, x, w):
    return loop(lambda i, h: [op.Tanh(h @ w), h.sum() * x[i, 0]], count, [x])


def until_small(x, w):
    def step(i, going, h):
        h = op.Tanh(h @ w) * 0.5
        return i < 2, h

    return while_loop(step, None, as_tensor(True), [x])


def growing(x, w):
    return loop(lambda i, h: op.Concat(h, op.Tanh(h[-1:] @ w), axis=0), 3, [x])


def nested(x, w):
    def outer(i, h):
        inner = scan(lambda s, row: [op.Sin(s @ w + row)] * 2, [h[0]], [h])[1]
        return cond(op.Equal(i % 2, 0), lambda: inner, lambda: inner * x)

    return loop(outer, 3, [x])


def handed_on(x, w):
    """The weight reaches the last state only in the third trip."""
    start = [as_tensor(np.ones(3, np.float32))] * 3
    return loop(lambda i, a, b, c: [a @ w, op.Sin(a), b * c], 4, start)[2] * x


def appending(x, w):
    def step(i, h, items):
        h = op.Tanh(h @ w + x[i])
        return h, op.SequenceInsert(items, h)

    items = loop(step, x.size(0), [x[0], op.SequenceEmpty()])[1]
    return op.ConcatFromSequence(items, axis=0, new_axis=1) @ w


def reading_back(x, w):
    def step(i, items):
        return op.SequenceInsert(
            items, op.Tanh(op.SequenceAt(items, -1) @ w) * op.SequenceAt(items, i)
        )

    return op.ConcatFromSequence(loop(step, 3, [op.SequenceConstruct(x)])[0], axis=0)


def list_edits(x, y):
    items = op.SplitToSequence(x, [1, 3], axis=0)
    items = op.SequenceErase(op.SequenceInsert(op.SequenceInsert(items, y, -1), y * y, 0), 1)
    return op.ConcatFromSequence(items, axis=0), op.SequenceAt(op.SequenceErase(items), -2)


def called_twice(x, w):
    def layer(x, w):
        return op.Tanh(x @ w)

    (once,) = call(layer, [x, w], name="layer", domain="local")
    return call(layer, [once, w], name="layer", domain="local")


ROWS = [
    *(built(f"If-{flag}", branch, np.array(flag), X, WEIGHT) for flag in (True, False)),
    built("Scan", recurrence, X, WEIGHT),
    built("Scan-reverse", lambda x, w: recurrence(x, w, reverse=True), X, WEIGHT),
    built("Scan-axes", across_columns, X, WEIGHT),
    built("Scan-no-state", lambda x, w: scan(lambda row: op.Sin(row @ w), [], [x]), X, WEIGHT),
    *(built(f"Loop-{n}", repeat, np.array(n), X, WEIGHT) for n in (0, 1, 3)),
    *(
        built(f"Loop-{f.__name__}", f, X, WEIGHT)
        for f in (until_small, growing, nested, handed_on, appending, reading_back)
    ),
    built("Sequence-edits", list_edits, X, values(2, 3)),
    built(
        "Sequence-unbind", lambda x: op.SequenceAt(op.SplitToSequence(x, axis=1, keepdims=0), 1), X
    ),
    built("function-twice", called_twice, X, WEIGHT),
    parsed(
        "function-attributes",
        HEADER
        + """main (float x, float w) => (y) {
            h = local.leak <slope = 0.3> (x, w)
            y = local.leak (h, w)
        }
        <domain: "local", opset_import: ["": 18]>
        leak <slope: float = 0.1> (a, b) => (c) {
            product = MatMul(a, b)
            c = LeakyRelu <alpha: float = @slope> (product)
        }""",
        x=X,
        w=WEIGHT,
    ),
    parsed(
        "SequenceMap",
        HEADER
        + """main (float x, float w) => (y) {
            rows = SplitToSequence(x)
            mapped = SequenceMap <body = body (float[1,3] a, float[3,3] b)
                => (float[1,3] c) { c = MatMul(a, b) }> (rows, w)
            y = ConcatFromSequence <axis = 0> (mapped)
        }""",
        x=sized(X),
        w=WEIGHT,
    ),
    parsed(
        "Scan-8",
        """<ir_version: 4, opset_import: ["": 8]>
        main (float start, float x) => (last, steps) {
            last, steps = Scan <num_scan_inputs = 1, body = body (float[2] s, float[2] row)
                => (float[2] next, float[2] out) {
                next = Mul(s, row)
                out = Tanh(next)
            }> ("", start, x)
        }""",
        start=sized(values(2, 2)),
        x=sized(values(2, 3, 2)),
    ),
]
