"""Memory on a device: allocations, the arena that activations share, and results that stay on the GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from ggml_py.raw import ffi

ALIGNMENT = 256
GROWTH = 1.25
_ADDRESS = ffi.typeof("uintptr_t")


def aligned(nbytes: Any) -> Any:
    return (nbytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def address_of(pointer: Any) -> int:
    return int(ffi.cast(_ADDRESS, pointer))


class Allocation:
    """Kernels see it at `address`, and the host at `host_address`. The rest are fields of a ggml tensor in it."""

    def __init__(
        self,
        owner: Any,
        nbytes: int,
        address: int,
        host_address: int,
        tensor_data: int,
        tensor_buffer: int = 0,
        tensor_extra: Any = None,
    ) -> None:
        self.owner, self.nbytes, self.address, self.tensor_data = owner, nbytes, address, tensor_data
        self.place, self.tensor_extra = (address, host_address, tensor_data, tensor_buffer), tensor_extra

    def part(self, start: int, nbytes: int) -> Allocation:
        address, host_address, tensor_data, tensor_buffer = self.place
        return Allocation(self.owner, nbytes, address + start, host_address + start, tensor_data + start, tensor_buffer)


class Arena:
    """What every program of an execution context uses in turn. It grows geometrically.

    A device's buffers are limited in size, so each `segment` of the arena's addresses is an allocation of its own.
    """

    def __init__(self, allocate: Callable[[int], Allocation], segment: int = 1 << 62) -> None:
        self._allocate, self.segment = allocate, segment // ALIGNMENT * ALIGNMENT
        self.allocations: dict[int, Allocation] = {}
        self.version = 0  # changes whenever an allocation goes

    def reserve(self, number: int, nbytes: int) -> Allocation:
        """The start of one segment."""
        held = self.allocations[number].nbytes if number in self.allocations else 0
        if held < nbytes or not held:
            self.version += 1
            self.allocations.pop(number, None)  # first, so that the two never exist together
            self.allocations[number] = self._allocate(max(nbytes, ALIGNMENT, min(int(held * GROWTH), self.segment)))
        return self.allocations[number]

    def clear(self) -> None:
        self.version += 1
        self.allocations = {}


class DeviceArray:
    """A result that stays on the GPU. `np.asarray` fetches it.

    One that grows in place is the corner of a larger array, its `store`. Only the longest array of a store may grow,
    and only once: that array's shape is taken out of the store's `unclaimed`.
    """

    __slots__ = ("allocation", "dtype", "ndim", "pool", "shape", "store", "unclaimed")
    unclaimed: dict[tuple[int, ...], bool]

    def __init__(
        self,
        pool: DevicePool,
        allocation: Allocation,
        shape: tuple[int, ...],
        dtype: np.dtype,
        store: DeviceArray | None = None,
    ) -> None:
        self.pool, self.allocation, self.store = pool, allocation, store
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        result = np.empty((self.store or self).shape, self.dtype)
        self.pool.device.read(self.allocation, result)
        if self.store:
            result = result[tuple(map(slice, self.shape))].copy()
        return result if dtype is None else result.astype(dtype)

    def __del__(self) -> None:
        if not self.store:
            self.pool.give_back(self.allocation)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)})"


class DevicePool:
    """Memory for DeviceArrays. A decoder drops and makes dozens per token, and allocating is slow."""

    MAX_IDLE = 512
    MAX_IDLE_BYTES = 1 << 30

    def __init__(self, device: Any) -> None:
        self.device = device
        self._idle: dict[int, list[Allocation]] = defaultdict(list)
        # Or the collector would free the memory of an array in a cycle, just as that gives it back.
        self._lent: set[Allocation] = set()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        nbytes = dtype.itemsize
        for size in shape:
            nbytes *= size
        step = 1 << max(nbytes.bit_length() - (3 if nbytes > 1 << 22 else 1), 16)
        nbytes = (nbytes // step + 1) * step
        array = DeviceArray(self, self._take(nbytes), shape, dtype)
        self._lent.add(array.allocation)
        return array

    def _take(self, nbytes: int) -> Allocation:
        with suppress(IndexError):
            return self._idle[nbytes].pop()
        spare = [allocation for each in list(self._idle.values()) for allocation in each]
        if len(spare) > self.MAX_IDLE or sum(allocation.nbytes for allocation in spare) > self.MAX_IDLE_BYTES:
            self.clear()
        return self.device.allocate(nbytes)

    def clear(self) -> None:
        self._idle.clear()

    def give_back(self, allocation: Allocation) -> None:
        self._lent.discard(allocation)
        self._idle[allocation.nbytes].append(allocation)


AnyArray: TypeAlias = np.ndarray | DeviceArray
