"""What validation found."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Status = Literal["passed", "failed", "warning", "skipped"]


@dataclass(frozen=True)
class Check:
    """`case` says which inputs were used. `node` and `tensor` say where the fault is."""

    name: str
    status: Status
    message: str
    node: str | None = None
    tensor: str | None = None
    case: str | None = None

    def __str__(self) -> str:
        return f"{self.status}: {self.name}{f' ({self.case})' if self.case else ''}: {self.message}"


@dataclass
class Report:
    """The checks of one model, in the order in which they ran."""

    model: str
    checks: list[Check] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """No check failed. Some may have been skipped."""
        return not self.failures

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.status == "failed"]

    @property
    def summary(self) -> str:
        counts = Counter(check.status for check in self.checks)
        listed = ", ".join(f"{count} {status}" for status, count in counts.items())
        return f"{self.model}: {'ok' if self.ok else 'FAILED'} ({listed})"

    def as_dict(self) -> dict[str, Any]:
        return {"model": self.model, "ok": self.ok, "checks": list(map(asdict, self.checks))}

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n  ".join([self.summary, *map(str, self.checks)])


def listing(names: list[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
