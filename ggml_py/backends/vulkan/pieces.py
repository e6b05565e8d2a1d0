"""Dividing a long run into submissions. Windows resets a GPU whose job takes two seconds, and Linux soon after."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

LONGEST = 0.1  # seconds, by estimate: a GPU that is throttled or shared must stay far from the limit too


class Groups(NamedTuple):
    """Some of one dispatch's workgroups."""

    position: int
    first: tuple[int, int]
    grid: tuple[int, int, int]


Piece = range | Groups  # a range is of whole dispatches


def pieces(seconds: Sequence[float], grids: Sequence[tuple[int, int]], fewest_groups: int) -> Iterator[Piece]:
    """For dispatches that take so long each. With under `fewest_groups`, a piece would end no sooner."""
    first, spent = 0, 0.0
    for position, (own, (width, height)) in enumerate(zip(seconds, grids)):
        if spent + own > LONGEST and position > first:
            yield range(first, position)
            first, spent = position, 0.0
        if own > LONGEST and width * height > fewest_groups:
            yield from _parts(position, width, height, max(int(width * height * LONGEST / own), fewest_groups))
            first = position + 1
        else:
            spent += own
    if first < len(seconds):
        yield range(first, len(seconds))


def _parts(position: int, width: int, height: int, most: int) -> Iterator[Groups]:
    rows = max(most // width, 1)
    for y in range(0, height, rows):
        for x in range(0, width, most):
            yield Groups(position, (x, y), (min(most, width - x), min(rows, height - y), 1))
