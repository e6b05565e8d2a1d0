"""Fitting prepared steps to one call's sizes and addresses.

ggml's nodes are built once. Their sizes, strides and addresses are words in memory that we own, so a new shape costs
one evaluation of each distinct size and one scatter, however many nodes there are.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ggml_py.backends.memory import GROWTH, Allocation, Arena, aligned
from ggml_py.compiler.memory_planning import Row, Stack
from ggml_py.compiler.views import Buffer, View
from ggml_py.ir.sizes import Dim, Size, agree, evaluate, hint, same
from ggml_py.raw import checked, ffi, lib

_BUFFER, _DATA, _NE, _NB = (ffi.offsetof("struct ggml_tensor", field) // 8 for field in ("buffer", "data", "ne", "nb"))
_SMALL_ROOM = 1 << 18  # bytes: up to this, room grows fourfold, since each move costs more than the memory
_TYPES = {1: "I8", 2: "I16", 4: "F32", 8: "I64"}


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


class Binding:
    """Steps are described to it first; then `seal`; then `resize`, `attach` and `commit` on each call."""

    def __init__(self, nbytes: int) -> None:
        self._words = np.zeros(nbytes // 8 + 64, np.int64)
        self._base = self._words.ctypes.data
        memory = ffi.cast("void *", aligned(self._base))
        self.context = ffi.gc(checked.ggml_init((nbytes, memory, True)), lib.ggml_free)
        self._dims: dict[Dim, int] = {}
        self._buffers: dict[Buffer, int] = {}
        self._size_words: list[tuple[int, int]] = []
        self._address_words: list[tuple[int, int, int]] = []

    def dim(self, size: Dim) -> int:
        """Where `sizes` will hold its value."""
        return self._dims.setdefault(size, len(self._dims))

    def buffer(self, buffer: Buffer) -> int:
        """Where `addresses` will hold its address."""
        return self._buffers.setdefault(buffer, len(self._buffers))

    def track(self, pointer: Any, sizes: Iterable[Dim], first_word: int = 0) -> None:
        """Keep consecutive 64-bit words of the context equal to these sizes."""
        for word, size in enumerate(sizes, (address_of(pointer) - self._base) // 8 + first_word):
            self._words[word] = hint(size)
            if isinstance(size, Size):
                self._size_words.append((word, self.dim(size)))

    def reserve(self, nbytes: int) -> Any:
        return lib.ggml_new_buffer(self.context, nbytes)

    @staticmethod
    def type_of(view: View) -> int:
        """Only float32 is computed on; of other types, only the width matters."""
        return getattr(lib, f"GGML_TYPE_{_TYPES[view.dtype.itemsize]}")

    def tensor(self, view: View) -> Any:
        """A ggml tensor that follows a view of up to four axes."""
        return self.place(lib.ggml_new_tensor_1d(self.context, self.type_of(view), 1), view)

    def place(self, tensor: Any, view: View) -> Any:
        """Make a tensor or a node follow a view."""
        counts, strides = [*view.shape[::-1], 1, 1, 1, 1][:4], []
        natural: Dim = 1
        for count, stride in zip(counts, (*view.strides[::-1], 0, 0, 0, 0)):
            strides.append(natural if same(count, 1) or (same(stride, 0) and agree(count, 1)) else stride)
            natural = strides[-1] * count
        self.track(tensor, counts, _NE)
        self.track(tensor, [stride * view.dtype.itemsize for stride in strides], _NB)
        word = (address_of(tensor) - self._base) // 8
        self._address_words.append((word, self.buffer(view.buffer), self.dim(view.offset * view.dtype.itemsize)))
        tensor.view_src, tensor.view_offs = ffi.NULL, 0
        return tensor

    def seal(self, steps: Sequence[Sequence[Buffer]], arenas: dict[str, Arena]) -> None:
        self._regions = []
        for space, arena in arenas.items():
            used = [[buffer for buffer in buffers if buffer.space == space] for buffers in steps]
            # The host fills and reads mapped buffers outside the steps, so none of them can share.
            packing = (Stack if space == "arena" else Row)(used)
            if packing.buffers:
                self._regions.append(_Region(self, arena, packing))
        self.addresses, self.host_addresses, self._handles, self._serials = np.zeros((4, len(self._buffers)), np.int64)
        for buffer, index in self._buffers.items():
            if buffer.space == "weight":
                self.attach(index, buffer.allocation, buffer.start)
        self._size_table = np.array(self._size_words, np.int64).reshape(-1, 2).T.copy()
        self._address_table = np.array(self._address_words, np.int64).reshape(-1, 3).T.copy()
        self._symbols: list[int] | None = None
        self._committed = b""
        self.version = 0  # changes whenever a size or an address does

    def resize(self, symbols: list[int]) -> None:
        resized = symbols != self._symbols
        if resized:
            self._symbols, self._committed = None, b""
            self.size_list = [evaluate(size, symbols) for size in self._dims]
            self.sizes = np.array(self.size_list, np.int64)
            words, dims = self._size_table
            self._words[words] = self.sizes[dims]
        for region in self._regions:
            if resized or region.has_moved():
                self.attach(region.buffers, *region.lay_out(self.sizes))
        self._symbols = symbols

    def evaluate(self, size: Dim) -> int:
        return evaluate(size, self._symbols or ())

    def attach(self, buffers: Any, allocation: Allocation, starts: Any = 0) -> None:
        self.addresses[buffers] = allocation.address + starts
        self.host_addresses[buffers] = allocation.host_address + starts
        self._handles[buffers] = allocation.handle
        self._serials[buffers] = allocation.serial

    def attach_address(self, buffer: int, address: int) -> None:
        self.addresses[buffer] = self.host_addresses[buffer] = address

    def commit(self) -> None:
        state = self.addresses.tobytes() + self._serials.tobytes()
        if state != self._committed:
            words, buffers, offsets = self._address_table
            self._words[words + _DATA] = self.addresses[buffers] + self.sizes[offsets]
            self._words[words + _BUFFER] = self._handles[buffers]
            self._committed = state
            self.version += 1


class _Region:
    """A program's part of one arena. Room for a buffer only ever grows, so most addresses survive a change of shape."""

    def __init__(self, binding: Binding, arena: Arena, packing: Row) -> None:
        self._arena, self._packing = arena, packing
        self.buffers = np.array([binding.buffer(buffer) for buffer in packing.buffers])
        self._dims = np.array([binding.dim(buffer.size * buffer.dtype.itemsize) for buffer in packing.buffers])
        self._leads = aligned(np.array([buffer.lead * buffer.dtype.itemsize for buffer in packing.buffers]))
        self._room = self._starts = np.zeros(len(self.buffers), np.int64)
        self._serial = 0

    def has_moved(self) -> bool:
        return self._arena.allocation is None or self._arena.allocation.serial != self._serial

    def lay_out(self, sizes: np.ndarray) -> tuple[Allocation, np.ndarray]:
        needed, starts = sizes[self._dims] + self._leads, self._starts
        room = self._room if self._arena.allocation else np.zeros_like(self._room)  # memory ran out: take none to spare
        if (outgrown := needed > room).any():
            grown = np.maximum((room * GROWTH).astype(np.int64), np.minimum(4 * room, _SMALL_ROOM))
            room = np.where(outgrown, aligned(np.maximum(needed, grown)), room)
            starts = self._packing.starts(room)
        allocation = self._arena.reserve(int((starts + room).max()))
        self._room, self._starts, self._serial = room, starts, allocation.serial
        return allocation, starts + self._leads


class HostView:
    """A view whose memory the host can reach, as numpy sees it."""

    def __init__(self, binding: Binding, view: View) -> None:
        itemsize = view.dtype.itemsize
        self._binding, self._dtype, self._ndim = binding, view.dtype, view.ndim
        self.buffer = binding.buffer(view.buffer)
        in_bytes = (size * itemsize for size in (*view.strides, view.offset, view.buffer.size))
        self.dims = [binding.dim(size) for size in (*view.shape, *in_bytes)]
        self.offset = self.dims[-2]

    def address(self) -> int:
        return self._binding.host_addresses.item(self.buffer) + self._binding.size_list[self.offset]

    def array(self) -> np.ndarray:
        sizes = self._binding.size_list
        *geometry, offset, nbytes = [sizes[dim] for dim in self.dims]
        memory = ffi.buffer(ffi.cast("char *", int(self._binding.host_addresses[self.buffer])), nbytes)
        return np.ndarray(geometry[: self._ndim], self._dtype, memory, offset, geometry[self._ndim :])  # type: ignore[arg-type]
