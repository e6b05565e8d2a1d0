"""A comparison's results, and their Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from benchmarks.accuracy import TOLERANCE


@dataclass
class Result:
    case: str
    peer: str
    precision: str
    setting: str
    seconds: list[float] = field(default_factory=list)
    error: float = float("inf")
    failure: str = ""

    @property
    def milliseconds(self) -> float:
        return 1000 * statistics.median(self.seconds)

    @property
    def is_right(self) -> bool:
        return not self.failure and self.error <= TOLERANCE[self.precision]

    def __str__(self) -> str:
        if self.failure:
            return f"failed: {' '.join(self.failure.split())[:200]}"
        verdict = "" if self.is_right else ", WRONG"
        return f"{self.milliseconds:.3f} ms, {len(self.seconds)} runs, error {self.error:.1e}{verdict}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def best(results: Iterable[Result], case: str, peer: str, precisions: Sequence[str]) -> Result | None:
    """The fastest right result; failing that, the fastest wrong one."""
    ran = [r for r in results if (r.case, r.peer) == (case, peer) and r.precision in precisions and not r.failure]
    return min(ran, key=lambda result: (not result.is_right, result.milliseconds), default=None)


def times_table(results: Sequence[Result]) -> str:
    def cell(result: Result | None) -> str:
        if result is None:
            return "failed"
        return f"{result.milliseconds:.2f}" + ("" if result.is_right else f" (wrong: {result.error:.0e})")

    columns = {(r.peer, r.precision): f"{r.peer} {r.setting.split()[0]}" for r in results}
    cases = dict.fromkeys(result.case for result in results)
    rows = ([case, *(cell(best(results, case, peer, [precision])) for peer, precision in columns)] for case in cases)
    return table(["Median ms", *columns.values()], rows)


def settings_table(results: Sequence[Result]) -> str:
    """A column for every setting, and not only each runtime's best."""
    cases: dict[str, list[str]] = {}
    for result in results:
        cases.setdefault(result.case, [result.case]).append(f"{result.milliseconds:.2f}" if result.is_right else "–")
    return table(["Median ms", *dict.fromkeys(f"{r.peer} {r.setting}" for r in results)], cases.values())


def speedup(results: Sequence[Result], case: str, precision: str, peer: str) -> float | None:
    """Over the peer's best right setting that is at least as precise as ours."""
    ours, theirs = best(results, case, "ggml", [precision]), best(results, case, peer, ["exact", precision])
    return theirs.milliseconds / ours.milliseconds if ours and theirs and ours.is_right and theirs.is_right else None


def speedups_table(results: Sequence[Result]) -> str:
    peers = dict.fromkeys(result.peer for result in results if result.peer != "ggml")
    precisions = dict.fromkeys(result.precision for result in results if result.peer == "ggml")
    columns = [(precision, peer) for precision in precisions for peer in peers]
    rows = {r.case: [speedup(results, r.case, *column) for column in columns] for r in results}
    known = [[ratio for ratio in column if ratio] for column in zip(*rows.values())]
    rows["**geometric mean**"] = [statistics.geometric_mean(ratios) if ratios else None for ratios in known]
    rows["**worst**"] = [min(ratios, default=None) for ratios in known]
    return table(
        ["Times faster", *(f"{precision} / {peer}" for precision, peer in columns)],
        ([label, *(f"{ratio:.2f}" if ratio else "–" for ratio in ratios)] for label, ratios in rows.items()),
    )
