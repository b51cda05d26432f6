"""The onnx package's node cases. Those that only spell out a function body run from the module."""

from tests.rules.node_cases import all_cases, verdict


def test_nearly_all_are_right_and_none_is_wrong():
    cases = (case for case in all_cases() if "_expanded" not in case.name)
    verdicts = {case.name: found for case in cases if (found := verdict(case))}
    assert not {name: why for name, (kind, why) in verdicts.items() if kind == "wrong"}
    right = sum(kind == "right" for kind, _ in verdicts.values())
    assert len(verdicts) > 500
    assert right >= 0.97 * len(verdicts)
