"""The onnx package's own node cases, differentiated through the public interface.

`python -m tests.rules.node_cases [WORD]` prints the counts, and each case that is not right.
"""

import sys
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import onnx_ops
from tests.rules.checks import assert_right, float_outputs
from tests.rules.differences import cotangent_for, runner


def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases() if case.model is not None]


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _repeatable(model):
    """A seeded Dropout draws the same mask only in the first run of each session."""
    if any(node.op_type == "Dropout" for node in model.graph.node):
        return lambda feeds: runner(model)(feeds)
    return runner(model)


def verdict(case):
    """ "right", "refused" or "wrong" with a reason, or None if onnxruntime has no float32 run."""
    names = [value.name for value in case.model.graph.input]
    feeds = dict(zip(names, map(_array, case.data_sets[0][0]), strict=False))
    wrt = list(float_outputs(feeds))
    try:
        outputs = float_outputs((run := _repeatable(case.model))(feeds)) if wrt else {}
    except Exception:  # onnxruntime raises many unrelated classes
        return None
    if not outputs:
        return None
    try:
        for of, y in outputs.items():
            _check(case.model, run, feeds, of, cotangent_for(y), wrt)
    except onnx_ops.GradientError as error:
        operators = {node.op_type for node in case.model.graph.node}
        named = any(name in str(error) for name in operators)
        return "refused" if named else "wrong", str(error)
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"
    return "right", ""


def _check(model, run, feeds, of, cotangent, wrt):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no gradient reaches")
        gradient = onnx_ops.gradient(model, of, wrt)
    results = runner(gradient)(feeds | {f"{of}_grad": cotangent})
    np.testing.assert_allclose(results[of], run(feeds)[of], rtol=1e-4, atol=1e-5)
    claims = {name: results[f"{name}_grad"] for name in wrt}
    assert_right(run, feeds, of, cotangent, claims, at_kinks=True, most=16)


if __name__ == "__main__":
    counts = Counter()
    for case in all_cases():
        if all(word in case.name for word in sys.argv[1:]) and (found := verdict(case)):
            counts[found[0]] += 1
            if found[0] != "right":
                print(found[0], case.name, " ".join(found[1].split())[:300], flush=True)
    print(dict(counts))
