"""The CPU's allocations are numpy arrays."""

import numpy as np

from ggml_py.backends.memory import ALIGNMENT, Allocation, aligned
from ggml_py.core import quotas
from ggml_py.errors import OutOfMemory

_LARGEST_SLAB = 1 << 25  # bytes


def holding(array: np.ndarray) -> Allocation:
    address = array.ctypes.data
    return Allocation(array, array.nbytes, 0, address, address)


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


class Slabs:
    """Weights side by side in large arrays. numpy asks for huge pages for those, which are read a tenth faster."""

    def __init__(self) -> None:
        self._free, self._taken = _aligned_bytes(0), 0

    def take(self, nbytes: int) -> np.ndarray:
        self._taken += nbytes
        if nbytes > _LARGEST_SLAB // 2:
            return _aligned_bytes(nbytes)
        if nbytes > len(self._free):
            self._free = _aligned_bytes(min(2 * self._taken, _LARGEST_SLAB))
        piece, self._free = self._free[:nbytes], self._free[aligned(nbytes) :]
        return piece

    def copy(self, array: np.ndarray) -> np.ndarray:
        copy = self.take(array.nbytes).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy
