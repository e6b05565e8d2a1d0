"""Rows of device memory, from which kernels take their sizes and addresses."""

import threading
from typing import Any, NamedTuple

import numpy as np

from ggml_py.core.device import Device
from ggml_py.raw import checked, ffi, lib

ROW_WORDS = 64  # of 32 bits: the grid, a spare word, the addresses, and the sizes
FIRST_ADDRESS = 4
_SHARED_ROWS = 256  # short plans share tables, since a device has only so many allocations


class Rows(NamedTuple):
    table: Any
    first: int
    words: np.ndarray  # [rows, ROW_WORDS]. Reading them is slow.


class Tables:
    def __init__(self, device: Device) -> None:
        assert lib.GGML_VK_ROW_BYTES == 4 * ROW_WORDS
        self._device, self._lock = device, threading.Lock()
        self._free: Rows | None = None

    def take(self, count: int) -> Rows:
        """They are freed with the last rows of their table."""
        if count > _SHARED_ROWS // 4:
            return self._new(count)
        with self._lock:
            table, first, words = (
                self._free if self._free and len(self._free.words) >= count else self._new(_SHARED_ROWS)
            )
            self._free = Rows(table, first + count, words[count:])
        return Rows(table, first, words[:count])

    def _new(self, count: int) -> Rows:
        memory = ffi.new("void **")
        table = checked.ggml_backend_vk_table_new(self._device.handle, count, memory)
        words = np.frombuffer(ffi.buffer(memory[0], 4 * ROW_WORDS * count), np.uint32).reshape(count, ROW_WORDS)
        return Rows(self._device.own(table, "ggml_backend_vk_table_free"), 0, words)
