"""Calls into ggml and oneDNN as rows of a table, which the shim runs without coming back to Python."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggml_py.backends.memory import address_of
from ggml_py.backends.onednn.library import check
from ggml_py.backends.onednn.openmp import function_address
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import Dim
from ggml_py.raw import ffi, libraries
from ggml_py.raw.guard import failure, guarded

UNCHECKED, RETURNS_STATUS, SETS_ERRNO = range(3)  # as in shim.h
_ROW = struct.Struct("6q")  # the function, its check, and four arguments
_OFFSET_BITS = 40
row = _ROW.pack
Launch = Callable[[], object]


class Calls:
    """`owners` keep alive what the rows point to."""

    __slots__ = ("owners", "rows")

    def __init__(self, rows: bytes, owners: object = None) -> None:
        self.rows, self.owners = rows, owners

    def __call__(self) -> None:
        if status := _call_all()(self.rows, len(self.rows) // _ROW.size):
            if status < 0:
                raise failure("ggml_backend_graph_compute")
            check(status, "primitive_execute")


@functools.cache
def _call_all() -> Any:
    return libraries.shim().ggml_py_call_all


def joined(parts: Iterable[Calls]) -> Calls:
    parts = list(parts)
    return Calls(b"".join([part.rows for part in parts]), parts)


def placeholder(operand: int) -> int:
    """Stands for an operand's address in a template. No other argument is negative. An offset may be added."""
    return ~operand << _OFFSET_BITS


class SideBySide:
    """Lists of calls, each for a thread of its own, that still lack their operands' addresses.

    A list is made of templates. Each is repeated for the rows of its offsets, which have a column for each operand.
    """

    def __init__(self, lists: Sequence[Sequence[tuple[Calls, np.ndarray]]], on_each_thread: int) -> None:
        self._on_each_thread = on_each_thread
        self._templates, offsets = zip(*[part for parts in lists for part in parts])
        repeats = [len(each) for each in offsets]
        rows = b"".join([template.rows * count for template, count in zip(self._templates, repeats)])
        self._words = np.frombuffer(rows, np.int64).copy()
        self._places = np.flatnonzero(self._words < 0)
        inverted, own_offsets = np.divmod(self._words[self._places], 1 << _OFFSET_BITS)
        self._operands = ~inverted
        ends = np.repeat([len(template.rows) for template in self._templates], repeats).cumsum()
        repetitions = ends.searchsorted(self._places * self._words.itemsize, "right")
        self._words[self._places] = np.concatenate(offsets)[repetitions, self._operands] + own_offsets
        nbytes = [sum([len(template.rows) * len(each) for template, each in parts]) for parts in lists]
        starts = itertools.accumulate(nbytes, initial=0)
        self._spans = np.array([(start, size // _ROW.size) for start, size in zip(starts, nbytes)])

    def at(self, addresses: Sequence[int]) -> Calls:
        words = self._words.copy()
        words[self._places] += np.array(addresses)[self._operands]
        if len(self._spans) == 1:
            return Calls(words.tobytes(), self._templates)
        spans = self._spans.copy()
        spans[:, 0] += address_of(ffi.from_buffer(words))
        arguments = address_of(ffi.from_buffer(spans)), len(spans), self._on_each_thread, 0
        call = row(shim_function("ggml_py_call_side_by_side"), RETURNS_STATUS, *arguments)
        return Calls(call, (self._templates, words, spans))


def merged(launches: Sequence[Launch]) -> list[Launch]:
    """The same work, with one launch for each run of tables."""
    result: list[Launch] = []
    for kind, group in itertools.groupby(launches, type):
        run: list[Any] = list(group)
        result += [joined(run)] if kind is Calls else run
    return result


# From the addresses of a dispatch's views, the written one first, and the values of its kernel's sizes.
Prepare = Callable[[Sequence[int], tuple[int, ...]], Calls]


@dataclass(frozen=True)
class Memset:
    sizes: tuple[Dim]  # in bytes

    def bind(self, *_: object) -> Prepare:
        memset = function_address(ctypes.memset)
        return lambda addresses, sizes: Calls(row(memset, UNCHECKED, addresses[0], 0, sizes[0], 0))


def add_zeroing(on: Lowering, view: View) -> None:
    """For a view without gaps."""
    on.add(Memset((view.size * view.dtype.itemsize,)), [], view, "memset")


def computing(backend: Any, graph: Any) -> Calls:
    return Calls(
        row(_graph_compute(), SETS_ERRNO, address_of(backend.handle), address_of(graph), 0, 0), (backend, graph)
    )


@functools.cache
def _graph_compute() -> int:
    return address_of(guarded("ggml_backend_graph_compute"))


@functools.cache
def shim_function(name: str) -> int:
    return address_of(ffi.addressof(libraries.shim(), name))
