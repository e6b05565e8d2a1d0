"""Host memory for weights. Most of the time that loading takes goes into the first touch of each page."""

import mmap
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ggml_py import system
from ggml_py.core import quotas
from ggml_py.errors import OutOfMemory

_ALIGNMENT = 256  # bytes
_SMALLEST_PIECE = 1 << 16  # a smaller array comes from numpy
_LARGEST_SLAB = 1 << 25 if system.HAS_HUGE_PAGES else 0  # without them, each weight may as well be freed whole
_MOST_SPARE = 1 << 25  # bytes, but for a single piece: nothing may come to use them, as when weights go to a GPU

Piece = tuple[mmap.mmap, int, int]  # a slab, a start and a length, in whole pages


class _Spares(threading.local):
    pieces: list[Piece] | None = None


_spares = _Spares()


class Slabs:
    """Weights side by side in huge pages, which are touched and read faster. Each gives its pages back when dropped."""

    def __init__(self) -> None:
        self._slab: mmap.mmap | None = None
        self._used = self._taken = 0

    def take(self, nbytes: int) -> np.ndarray:
        quotas.check_memory(nbytes)
        if nbytes < _SMALLEST_PIECE:
            memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
            return memory[-memory.ctypes.data % _ALIGNMENT :][:nbytes]
        length = nbytes + -nbytes % mmap.PAGESIZE
        piece = _spare(length) or self._new(length)
        array = np.frombuffer(piece[0], np.uint8, nbytes, piece[1])
        weakref.finalize(array, _give_back, piece).atexit = False
        return array

    def copy(self, array: np.ndarray) -> np.ndarray:
        copy = self.take(array.nbytes).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    def _new(self, length: int) -> Piece:
        self._taken += length
        if length > _LARGEST_SLAB // 2:
            return _new_slab(length), 0, length
        if not self._slab or self._used + length > len(self._slab):
            try:
                self._slab, self._used = _new_slab(min(2 * self._taken, _LARGEST_SLAB)), 0
            except OutOfMemory:  # there may still be room for this one alone
                return _new_slab(length), 0, length
        self._used += length
        return self._slab, self._used - length, length


def _new_slab(nbytes: int) -> mmap.mmap:
    try:
        return system.private_pages(nbytes, huge=True)
    except (OSError, OverflowError):
        raise OutOfMemory(f"the host has no room for {nbytes:,} bytes of weights") from None


def _spare(length: int) -> Piece | None:
    """From the shortest run of spare pages that is long enough."""
    if not _spares.pieces:
        return None
    pieces, _spares.pieces = _spares.pieces, []  # a finaliser may add one meanwhile
    runs = sorted(_joined(pieces), key=lambda run: run[2])
    found = None
    for slab, start, available in runs:
        if not found and available >= length:
            found, start, available = (slab, start, length), start + length, available - length
        if available:
            _spares.pieces.append((slab, start, available))
    return found


def _joined(pieces: list[Piece]) -> list[Piece]:
    runs: list[Piece] = []
    for slab, start, length in sorted(pieces, key=lambda piece: (id(piece[0]), piece[1])):
        if runs and runs[-1][0] is slab and runs[-1][1] + runs[-1][2] == start:
            _, start, before = runs.pop()
            length += before
        runs.append((slab, start, length))
    return runs


def _give_back(piece: Piece) -> None:
    if (spares := _spares.pieces) is None:
        system.discard_pages(*piece)
        return
    spares.append(piece)
    while len(spares) > 1 and sum(length for *_, length in spares) > _MOST_SPARE:
        system.discard_pages(*spares.pop(0))


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Inside, weights that this thread rearranges move into the pages of those that it rearranged before."""
    outer, _spares.pieces = _spares.pieces, []
    try:
        yield
    finally:
        spares, _spares.pieces = _spares.pieces, outer
        for piece in spares:
            _give_back(piece)


def letting_go_of_pages(array: np.ndarray) -> system.NativeCall | None:
    """For one in a mapped file, a C function and its arguments. The pages are mapped again if they are read."""
    owner: Any = array
    while isinstance(owner, (np.ndarray, memoryview)):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap) or np.frombuffer(owner, np.uint8).flags.writeable or not array.size:
        return None
    start, stop = np.lib.array_utils.byte_bounds(array)
    start -= start % mmap.PAGESIZE
    return system.paging_out(start, stop - start)


def let_go_of_pages(array: np.ndarray) -> None:
    """Once it has been copied."""
    if call := letting_go_of_pages(array):
        call[0](*call[1:])
