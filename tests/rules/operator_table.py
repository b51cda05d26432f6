"""Renew the table in docs/differentiable-operators.md: `python -m tests.rules.operator_table`."""

from pathlib import Path

from onnx_ops.autodiff.catalogue import differentiable_operators

PAGE = Path(__file__).parents[2] / "docs" / "differentiable-operators.md"
MARKER = "<!-- generated from the registry by `python -m tests.rules.operator_table` -->\n"
SOURCES = {
    "rule": "Their own rule",
    "lowering": "Restated in other operators",
    "function body": "ONNX's function body",
    "zero": "Zero: constant almost everywhere",
}


def current_page():
    operators = differentiable_operators()
    lines = ["| Gradient | Operators |", "|---|---|"]
    for source, title in SOURCES.items():
        lines.append(f"| {title} | {', '.join(n for n in operators if operators[n] == source)} |")
    before, _, after = PAGE.read_text(encoding="utf-8").split(MARKER)
    return before + MARKER + "\n" + "\n".join(lines) + "\n\n" + MARKER + after


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
