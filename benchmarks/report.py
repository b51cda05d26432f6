"""The table and the chart of docs/performance.md."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import OURS, TORCH

HEADER = (
    "| Work | Ours, ms | PyTorch, ms | Times as fast | Target | Other peers "
    "| Peak MB, ours / PyTorch |\n|---|--:|--:|--:|--:|---|--:|"
)


@dataclass(frozen=True)
class Row:
    name: str
    target: float
    seconds: dict[str, float]
    ratios: dict[str, float]
    megabytes: dict[str, float]

    @property
    def met(self) -> bool:
        return self.ratios[TORCH] >= self.target

    def as_markdown(self) -> str:
        cells = [
            self.name,
            *(f"{self.seconds[side] * 1000:.4g}" for side in (OURS, TORCH)),
            f"{self.ratios[TORCH]:.2f}" + ("" if self.met else " (missed)"),
            f"{self.target:g}",
            ", ".join(
                f"{ratio:.2f} x {peer}" for peer, ratio in self.ratios.items() if peer != TORCH
            ),
            " / ".join(f"{peak:.0f}" for peak in self.megabytes.values()),
        ]
        return f"| {' | '.join(cells)} |"


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names, ratios = [row.name for row in rows], [row.ratios[TORCH] for row in rows]
    colours = ["tab:blue" if row.met else "tab:orange" for row in rows]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.scatter([row.target for row in rows], names, marker="|", color="black", zorder=3)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("times as fast as PyTorch (|: target; orange: target missed)")
    axes.invert_yaxis()
    axes.margins(y=0.01)
    figure.savefig(path, dpi=90)
