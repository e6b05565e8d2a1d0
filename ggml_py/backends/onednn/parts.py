"""One descriptor's work, done by a few primitives that other sizes can share. Their results may overlap."""

import ctypes
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ggml_py.backends.calls import UNCHECKED, Calls, row
from ggml_py.backends.onednn.openmp import function_address
from ggml_py.backends.onednn.primitives import Lane, Runnable

_MEMMOVE, _MEMSET = map(function_address, (ctypes.memmove, ctypes.memset))
_FEWEST_ROWS, _FINEST_SHARE = 16, 16


class Staging(NamedTuple):
    """An operand is read from a copy of some of its bytes, between zeros."""

    operand: int
    before: int
    copied: int
    after: int


class Part(NamedTuple):
    primitive: Runnable
    offsets: Sequence[int]  # into each operand, in bytes
    staging: Staging | None = None


class InParts:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts, distinct = parts, {part.primitive for part in parts}
        self.is_fast, self.threads = all(each.is_fast for each in distinct), max(each.threads for each in distinct)
        self.kilobytes = sum(each.kilobytes for each in distinct)

    def at(self, lane: Lane, *addresses: int) -> Calls:
        rows: list[bytes] = []
        owners: list[object] = [self]
        for primitive, offsets, staging in self._parts:
            places = list(map(operator.add, addresses, offsets))
            if staging:
                operand, before, copied, after = staging
                owners.append(room := lane.room_for_copies(before + copied + after))
                rows.append(row(_MEMSET, UNCHECKED, room.address, 0, before, 0))
                rows.append(row(_MEMMOVE, UNCHECKED, room.address + before, places[operand], copied, 0))
                rows.append(row(_MEMSET, UNCHECKED, room.address + before + copied, 0, after, 0))
                places[operand] = room.address
            rows.append(primitive.at(lane, *places).rows)
        return Calls(b"".join(rows), owners)


def from_row(primitive: Runnable, first: int, row_bytes: Sequence[int]) -> Part:
    """A row further on is `row_bytes` further in each operand."""
    return Part(primitive, [first * step for step in row_bytes])


def in_powers_of_two(count: int) -> Iterator[tuple[int, int]]:
    """The first and the number of the rows of each part. The last part may begin within the one before."""
    first, size = 0, 1 << count.bit_length() - 1
    least = max(size // _FINEST_SHARE, min(size, _FEWEST_ROWS))
    while first < count:
        while size > least and first + size >= count + least:
            size //= 2
        yield min(first, count - size), size
        first += size
