"""What a subcommand has to say, to scripts and to people."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


class Report(NamedTuple):
    facts: dict[str, Any]
    text: str
    passed: bool = True


def table(title: str, rows: Iterable[Iterable[object]]) -> str:
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join([title, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)])


def progress(items: Sequence[Item], what: str) -> Iterable[Item]:
    """With a bar on standard error, if that is a terminal."""
    return tqdm(items, what, leave=False, disable=None)


def _printable(cell: object) -> str:
    """Names come from the model, and must not steer the terminal."""
    return text if (text := str(cell)).isprintable() else repr(text)
