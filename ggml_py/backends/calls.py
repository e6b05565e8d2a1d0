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
_SPAN_BYTES = 16
_FROM_START, _AS_IT_IS = -2, -1  # what a word of `SideBySide` is relative to, if not to an operand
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

    A list is made of templates. Each is repeated for the rows of its offsets, which have a column for each operand,
    and then one of zeros.
    """

    def __init__(self, lists: Sequence[Sequence[tuple[Calls, np.ndarray]]], on_each_thread: int) -> None:
        self._count, self._on_each_thread = len(lists), on_each_thread
        self._templates = [template for parts in lists for template, _ in parts]
        # One array holds where each list starts and how many rows it has, and then the lists.
        spans, start = [], self._count * _SPAN_BYTES
        blocks, bases = [], [np.array([_FROM_START, _AS_IT_IS] * self._count)]
        for parts in lists:
            nbytes = sum([len(template.rows) * len(offsets) for template, offsets in parts])
            spans += [start, nbytes // _ROW.size]
            start += nbytes
            for template, offsets in parts:
                words = np.frombuffer(template.rows, np.int64)
                marks = np.minimum(words >> _OFFSET_BITS, 0)
                operands = ~marks  # _AS_IT_IS for a word that is no placeholder
                blocks.append(words - (marks << _OFFSET_BITS) + offsets.take(operands, 1))
                bases += [operands] * len(offsets)
        self._words, self._bases = np.concatenate([spans, *blocks], None), np.concatenate(bases)

    def at(self, addresses: Sequence[int]) -> Calls:
        words = np.empty_like(self._words)
        start = address_of(ffi.from_buffer(words))
        np.add(self._words, np.array([*addresses, start, 0]).take(self._bases), words)
        if self._count == 1:
            return Calls(words.tobytes()[_SPAN_BYTES:], self._templates)
        arguments = start, self._count, self._on_each_thread, 0
        call = row(shim_function("ggml_py_call_side_by_side"), RETURNS_STATUS, *arguments)
        return Calls(call, (self._templates, words))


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
