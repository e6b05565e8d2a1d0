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
_WORDS, _SECOND_ARGUMENT = 6, 3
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


class Relocatable:
    """Templates, each repeated for the rows of its offsets, that still lack their operands' addresses.

    In a template's calls of `function`, the second argument numbers an operand.
    """

    def __init__(self, parts: Sequence[tuple[Calls, np.ndarray]], function: int) -> None:
        self._templates = [template for template, _ in parts]
        rows = b"".join([template.rows * len(offsets) for template, offsets in parts])
        self._words = np.frombuffer(rows, np.int64).copy()
        self._places = np.flatnonzero(self._words[::_WORDS] == function) * _WORDS + _SECOND_ARGUMENT
        self._operands, done = self._words[self._places], 0
        for template, offsets in parts:
            count = np.count_nonzero(np.frombuffer(template.rows, np.int64)[::_WORDS] == function)
            places = self._places[done : done + count * len(offsets)]
            self._words[places] = offsets[:, self._operands[done : done + count]].ravel()
            done += len(places)

    def at(self, addresses: np.ndarray) -> Calls:
        words = self._words.copy()
        words[self._places] += addresses[self._operands]
        return Calls(words.tobytes(), self._templates)


def side_by_side(lanes: Sequence[Calls], on_each_thread: int) -> Calls:
    """Each on a thread of its own."""
    if len(lanes) == 1:
        return lanes[0]
    lists = np.array(
        [(address_of(ffi.from_buffer(lane.rows)), len(lane.rows) // _ROW.size) for lane in lanes], np.int64
    )
    arguments = lists.ctypes.data, len(lanes), on_each_thread, 0
    return Calls(row(shim_function("ggml_py_call_side_by_side"), RETURNS_STATUS, *arguments), (lanes, lists))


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
