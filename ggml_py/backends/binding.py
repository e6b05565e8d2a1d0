"""One run's sizes and addresses, for a plan in one execution context.

Whatever will need a size or an address asks for its index first. A new shape then costs a few numpy calls, however many
dispatches there are.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ggml_py.backends.memory import GROWTH, Allocation, Arena, aligned
from ggml_py.compiler.memory_planning import MemoryLayout
from ggml_py.compiler.views import Buffer, View
from ggml_py.ir.polynomials import Monomial
from ggml_py.ir.sizes import Dim, Size, terms_of
from ggml_py.raw import ffi

_SMALL_ROOM = 1 << 18  # bytes: up to this, room grows fourfold, since each move costs more than the memory
_POINTER = ffi.typeof("char *")
_WORD = (1 << 64) - 1


class Binding:
    """Ask for indices; then `seal`; then `resize` and `attach` on each call."""

    def __init__(self, weights: Callable[[Buffer], Allocation], symbols: list[int]) -> None:
        self.symbols = symbols  # of the latest call
        self.version = 0  # changes whenever a size or an address does
        self.layout_version = 0  # the same, but not for the address of an argument or a result
        self.arena_version = 0  # changes only when buffers move in an arena
        self._load = weights
        self._sizes: dict[Dim, int] = {}
        self._buffers: dict[Buffer, int] = {}
        self._weights: dict[Buffer, Allocation] = {}
        self._attached: dict[tuple[int, ...], list[tuple[int, ...]]] = {}

    def size(self, size: Dim) -> int:
        """Where `sizes` will hold its value."""
        return self._sizes.setdefault(size, len(self._sizes))

    def buffer(self, buffer: Buffer) -> int:
        """Where `addresses` and the arrays like it will hold its place."""
        if buffer.weights:
            self.weights(buffer)
        return self._buffers.setdefault(buffer, len(self._buffers))

    def offset(self, view: View) -> int:
        """As `size`, for the view's first byte in its buffer."""
        return self.size(view.offset * view.dtype.itemsize)

    def weights(self, buffer: Buffer) -> Allocation:
        if buffer not in self._weights:
            self._weights[buffer] = self._load(buffer)
        return self._weights[buffer]

    def seal(self, memory: Mapping[str, MemoryLayout], arenas: Mapping[str, Arena]) -> None:
        self._regions = [_Region(self, arenas[space], layout) for space, layout in memory.items()]
        self._table = _SizeTable(list(self._sizes))
        self._places = np.zeros((4, len(self._buffers)), np.int64)
        self.addresses, self.host_addresses, self.tensor_data, self.tensor_buffers = self._places
        for buffer, allocation in self._weights.items():
            self.attach(self._buffers[buffer], allocation)
        self._is_sized = False

    def resize(self, symbols: list[int]) -> None:
        is_new = not self._is_sized or symbols != self.symbols
        if is_new:
            self._is_sized, self.symbols = False, symbols
            self.version = self.layout_version = self.version + 1
            self.sizes = self._table.evaluate(symbols)
            self.size_list: list[int] = self.sizes.tolist()
        for region in self._regions:
            if ((is_new and region.varies) or region.has_moved()) and region.lay_out(self.sizes, self._places):
                self.version = self.layout_version = self.arena_version = self.version + 1
        self._is_sized = True

    def attach(self, buffer: int, allocation: Allocation) -> None:
        if tuple(self._places[:, buffer].tolist()) != allocation.place:
            self._places[:, buffer] = allocation.place
            self.version += 1

    def attach_all(self, buffers: tuple[int, ...], places: list[tuple[int, ...]]) -> None:
        """For buffers that are only ever attached together."""
        if self._attached.get(buffers) != places:
            self._places[:, buffers] = np.array(places).T
            self._attached[buffers] = places
            self.version += 1

    def attach_address(self, buffer: int, address: int) -> None:
        """On the CPU."""
        if self.addresses.item(buffer) != address:
            self._places[:3, buffer] = address
            self.version += 1


class _SizeTable:
    """Many polynomials, evaluated together. The arithmetic wraps around, which is exact for a result that fits."""

    def __init__(self, sizes: Sequence[Dim]) -> None:
        polynomials = [terms_of(size) for size in sizes]
        monomials: dict[Monomial, int] = {}
        terms = [term for polynomial in polynomials for term in polynomial.items()]
        self._columns = np.array([monomials.setdefault(monomial, len(monomials)) for monomial, _ in terms], np.intp)
        self._factors = np.array([factor & _WORD for _, factor in terms], np.uint64)
        self._starts = np.cumsum([0, *map(len, polynomials)])[:-1]
        self._monomials = list(monomials)

    def evaluate(self, symbols: Sequence[int]) -> np.ndarray:
        values = [math.prod([symbols[symbol] for symbol in monomial]) & _WORD for monomial in self._monomials]
        terms = np.array(values, np.uint64)[self._columns] * self._factors
        return np.add.reduceat(terms, self._starts).view(np.int64)


class _Region:
    """A program's part of one arena. Room for a buffer only ever grows, so most addresses survive a change of shape."""

    def __init__(self, binding: Binding, arena: Arena, layout: MemoryLayout) -> None:
        self._arena, self._layout = arena, layout
        self.buffers = np.array([binding.buffer(buffer) for buffer in layout.buffers])
        self._sizes = np.array([binding.size(buffer.size) for buffer in layout.buffers])
        self.varies = any(isinstance(buffer.size, Size) for buffer in layout.buffers)
        self._itemsizes = np.array([buffer.dtype.itemsize for buffer in layout.buffers])
        self._leads = aligned(np.array([buffer.lead for buffer in layout.buffers]) * self._itemsizes)
        self._room = self._starts = np.zeros(len(self.buffers), np.int64)
        self._version = -1  # the arena's

    def has_moved(self) -> bool:
        return self._arena.version != self._version

    def lay_out(self, sizes: np.ndarray, places: np.ndarray) -> bool:
        """Writes its buffers' places, unless all stay where they are."""
        arena, needed, starts = self._arena, sizes[self._sizes] * self._itemsizes + self._leads, self._starts
        room = self._room if arena.allocations else np.zeros_like(self._room)  # memory ran out: take none to spare
        if np.count_nonzero(outgrown := needed > room):
            grown = np.maximum((room * GROWTH).astype(np.int64), np.minimum(4 * room, _SMALL_ROOM))
            room = np.where(outgrown, aligned(np.maximum(needed, np.minimum(grown, arena.segment))), room)
            starts = self._layout.starts(room, arena.segment)
        elif not self.has_moved():
            return False
        self._version = -1  # until all have a place
        segments, offsets = np.divmod(starts, arena.segment)
        for number in set(segments.tolist()):
            inside = segments == number
            allocation = arena.reserve(number, int((offsets + room)[inside].max()))
            places[:, self.buffers[inside]] = np.array(allocation.place)[:, None]
        places[:3, self.buffers] += offsets + self._leads
        self._room, self._starts, self._version = room, starts, arena.version
        return True


class HostView:
    """A view whose memory the host can reach, as numpy sees it."""

    def __init__(self, binding: Binding, view: View) -> None:
        itemsize = view.dtype.itemsize
        self._binding, self._dtype, self._ndim = binding, view.dtype, view.ndim
        self.buffer = binding.buffer(view.buffer)
        in_bytes = [size * itemsize for size in (*view.strides, view.offset, view.buffer.size)]
        self.sizes = [binding.size(size) for size in (*view.shape, *in_bytes)]
        self._pick_sizes = operator.itemgetter(*self.sizes)
        self._version = -1
        self._place: tuple[int, tuple[int, ...]] | None = None

    def array(self) -> np.ndarray:
        binding = self._binding
        if self._version != binding.version:
            place = binding.host_addresses.item(self.buffer), self._pick_sizes(binding.size_list)
            if place != self._place:
                self._array, self._place = self._made(*place), place
            self._version = binding.version
        return self._array

    def _made(self, address: int, sizes: tuple[int, ...]) -> np.ndarray:
        *geometry, offset, nbytes = sizes
        memory: Any = ffi.buffer(ffi.cast(_POINTER, address), nbytes)
        return np.ndarray(geometry[: self._ndim], self._dtype, memory, offset, geometry[self._ndim :])
