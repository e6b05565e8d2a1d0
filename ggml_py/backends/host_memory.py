"""The CPU's allocations are numpy arrays."""

from contextlib import suppress

import numpy as np

from ggml_py.backends.memory import ALIGNMENT, Allocation
from ggml_py.core import quotas
from ggml_py.errors import OutOfMemory

_LARGEST_NOTED_BLOCK = 31 << 20  # bytes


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
