"""The CPU's allocations are numpy arrays."""

import numpy as np

from ggml_py.errors import OutOfMemory
from ggml_py.plan.memory import ALIGNMENT, Allocation, aligned


def holding(array: np.ndarray, address: int) -> Allocation:
    return Allocation(array, array.nbytes, 0, address, address)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise OutOfMemory(f"there is no room for an array of shape {list(shape)} and type {dtype}") from error


def allocate(nbytes: int) -> Allocation:
    memory = empty((nbytes + ALIGNMENT,), np.dtype(np.uint8))
    return holding(memory[:nbytes], aligned(memory.ctypes.data))
