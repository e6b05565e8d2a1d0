"""Weights that lie in a mapped file."""

import mmap
from typing import Any

import numpy as np


def let_go_of_pages(array: np.ndarray) -> None:
    """Once it has been copied, the process need not hold its pages. They are mapped again if they are read."""
    owner: Any = array
    while isinstance(owner, (np.ndarray, memoryview)):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and not (whole := np.frombuffer(owner, np.uint8)).flags.writeable:
        start, stop = (bound - whole.ctypes.data for bound in np.lib.array_utils.byte_bounds(array))
        start -= start % mmap.PAGESIZE
        owner.madvise(mmap.MADV_DONTNEED, start, stop - start)
