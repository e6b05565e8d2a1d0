"""Where each step of a run took place, why, and how long it took."""

from typing import NamedTuple


class ExplainedStep(NamedTuple):
    where: str  # "cpu", "gpu" or "host"
    what: str
    origin: str
    reason: str  # why it is on the host
    seconds: float


class Explanation(list[ExplainedStep]):
    def __str__(self) -> str:
        rows = [("where", "ms", "step", "from")] + [
            (step.where, f"{step.seconds * 1e3:.3f}", step.what, "; ".join(filter(None, (step.origin, step.reason))))
            for step in self
        ]
        rows.append(("total", f"{sum(step.seconds for step in self) * 1e3:.3f}", f"{len(self)} steps", ""))
        width = max(len(row[2]) for row in rows)
        return "\n".join(f"{where:5} {ms:>9}  {what:{width}}  {origin}".rstrip() for where, ms, what, origin in rows)

    __repr__ = __str__
