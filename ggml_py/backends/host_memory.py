"""The CPU's allocations are numpy arrays."""

import math
import sys
from collections import deque
from contextlib import suppress

import numpy as np

from ggml_py.backends.memory import ALIGNMENT, Allocation
from ggml_py.core import quotas
from ggml_py.errors import OutOfMemory

_LARGEST_NOTED_BLOCK = 31 << 20  # bytes
SMALLEST_POOLED, MOST_POOLED = 1 << 18, 1 << 29  # bytes: of one result, and of all together
_MOST_BLOCKS = 512  # each is looked at before another is made


def holding(array: np.ndarray) -> Allocation:
    address = array.ctypes.data
    return Allocation(array, array.nbytes, address, address, address)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    try:
        array = np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise OutOfMemory(f"there is no room for an array of shape {list(shape)} and type {dtype}") from error
    quotas.check_memory(array.nbytes)
    return array


def _aligned_bytes(nbytes: int) -> np.ndarray:
    memory = empty((nbytes + ALIGNMENT,), np.dtype(np.uint8))
    return memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]


def allocate(nbytes: int) -> Allocation:
    return holding(_aligned_bytes(nbytes))


def keep_freed_pages() -> None:
    """glibc gives freed memory back to the kernel beyond twice the largest block that it has seen freed.

    A run's many results, such as a decoder's cache, would so be paged in afresh each time. No page is touched here.
    """
    with suppress(MemoryError):
        np.empty(_LARGEST_NOTED_BLOCK, np.uint8)


class _Block(np.ndarray):
    """With a plain array in its place, numpy would make that the `base` of a result's views, and not the result."""


def is_whole(array: np.ndarray) -> bool:
    """Whether any other array in its memory is a view of it."""
    return array.flags.owndata or type(array.base) is _Block


def _references_to_first(blocks: deque[_Block]) -> int:
    return sys.getrefcount(blocks[0])


_UNUSED = _references_to_first(deque([_Block(0)]))


class ResultPool:
    """Memory for one execution context's large results, which is used again once no array refers to it.

    Paging a result in afresh takes several times as long as filling it. The pool lets go of its unused blocks before
    it makes one, so it never holds more than its results took at one time.
    """

    def __init__(self) -> None:
        self._blocks: deque[_Block] = deque()  # the least recently given out is first

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if not SMALLEST_POOLED <= nbytes <= MOST_POOLED // 2:
            return empty(shape, dtype)
        step = 1 << (nbytes.bit_length() - 4)  # so that a result that grows a little still fits
        quotas.check_memory(nbytes)
        return np.ndarray(shape, dtype, self._block(nbytes + -nbytes % step))

    def clear(self) -> None:
        self._blocks.clear()

    def _block(self, nbytes: int) -> _Block:
        blocks, in_use = self._blocks, deque[_Block]()
        for _ in range(len(blocks)):
            is_unused = _references_to_first(blocks) == _UNUSED
            blocks.rotate(-1)
            if not is_unused:
                in_use.append(blocks[-1])
            elif blocks[-1].nbytes == nbytes:
                return blocks[-1]
        if len(in_use) == _MOST_BLOCKS or nbytes + sum(block.nbytes for block in in_use) > MOST_POOLED:
            in_use.clear()  # each is then freed with its last array
        blocks.clear()
        self._blocks = in_use
        in_use.append(_Block(nbytes, np.uint8))
        return in_use[-1]
