"""The few rows of a matrix-vector product, on their way into shared memory. They may be normalised on the way."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan import storage
from ggml_py.backends.vulkan import transcendental as real
from ggml_py.backends.vulkan.epilogue import Term, begin_terms
from ggml_py.backends.vulkan.kernel import FEW_REGISTERS, Kernel, is_aligned
from ggml_py.backends.vulkan.spirv import Shared, Variable, exchange
from ggml_py.backends.vulkan.thin_attention import Parts
from ggml_py.backends.vulkan.values import F32, U32, Value
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import ceil_div, product

_MOST_UNROLLED = 8  # loads that a thread makes at once


class Rows(NamedTuple):
    """`x`, or a prologue of elementwise terms whose root is `x` normalised."""

    x: View
    terms: tuple[Term, ...] = ()
    epsilon: float = 0.0
    centre: bool = False
    parts: Parts | None = None  # of a single row. `x` then gives only its shape.


class _Piece(NamedTuple):
    row: Any
    at: Value  # from the start of what is staged. It may lie past the end.
    words: list[Value]
    finish: Callable[..., list[Value]] | None


def chunks_per_run(width: int, *, is_half: bool) -> int:
    """Of 16 bytes. An odd number spreads neighbouring threads' runs over the banks."""
    return width // (8 if is_half else 4) | 1


def most_chunks(shared_bytes: int) -> int:
    return shared_bytes * 3 // 4 // 16


class StagedRows:
    """A step is a `stride` of the depth, of which each thread has a run of `width`.

    Short rows are staged at once. Long ones go a step at a time, and the next step's are loaded meanwhile.
    With an `order`, they are float16, and each eight neighbours lie in that order.
    """

    def __init__(
        self, kernel: Kernel, rows: Rows, count: int, width: int, stride: int, order: Sequence[int], first_row: Any
    ) -> None:
        self._first_row = first_row
        self._kernel, self._rows, self._width, self._stride, self._order = kernel, rows, width, stride, order
        self._depth, self._per_run = int(rows.x.shape[-1]), chunks_per_run(width, is_half=bool(order))
        steps, per_step = ceil_div(self._depth, stride), stride // width * self._per_run
        self._is_whole = count * steps * per_step <= most_chunks(kernel.limits.shared_bytes)
        self._is_whole &= count == 1 or steps <= 2 or bool(rows.terms)  # or waiting for them all would take too long
        self._steps = steps if self._is_whole else 1
        self._pitch = self._steps * per_step + (4 - self._steps * per_step) % 8
        self._shared = Shared(kernel, U32.times(4), count * self._pitch)
        self._count, self._last_row = count, kernel.value(kernel.size(product(rows.x.shape[:-1]) - 1))
        self._per_chunk = 8 if order else 4
        self._lanes = self._per_chunk if is_aligned(rows.x, -1, self._per_chunk) else 1
        self._length = self._steps * stride
        self._most_unrolled = _MOST_UNROLLED // (int(rows.parts.view.shape[0]) if rows.parts else 1)

        # Loads that are begun together wait together, so short rows stay in registers until their norm is known.
        is_held = self._is_whole and self._turns(self._length) * count <= self._most_unrolled
        self._held = list(self._load(0, self._length)) if is_held else None
        if rows.terms:
            self._means = self._averages([0] * count, 1) if rows.centre else [0] * count
            self._factors = [(each + rows.epsilon).call("InverseSqrt") for each in self._averages(self._means, 2)]
        if self._is_whole:
            self._fill(0, self._held or self._load(0, self._length))
        else:
            self._upcoming = [[Variable(word) for word in piece.words] for piece in self._load_step(0)]

    def reach(self, step: Any) -> None:
        if self._is_whole:
            return
        start = step * self._stride
        upcoming = self._load_step(start + self._stride)
        loaded = exchange(self._upcoming, [piece.words for piece in upcoming])
        self._kernel.barrier()
        self._fill(start, [_Piece(row, at, words, None) for (row, at, *_), words in zip(upcoming, loaded)])

    def read(self, step: Any, run: Value, row: Any, chunk: int) -> list[Value]:
        """Four words of one of the step's runs."""
        runs_before = (step if self._is_whole else 0) * (self._stride // self._width) + run
        return self._shared[runs_before * self._per_run + (row * self._pitch + chunk)].parts()

    def _turns(self, length: int) -> int:
        return ceil_div(length, self._kernel.threads * self._lanes)

    def _load(self, start: Any, length: int, *, with_terms: bool = True) -> Iterator[_Piece]:
        """This thread's share of so many elements of each row."""
        kernel, turns = self._kernel, self._turns(length)
        together = ceil_div(turns, ceil_div(turns * self._count, self._most_unrolled))
        for turn in kernel.loop(0, turns, together, unroll=False) if together < turns else [0]:
            places = [(kernel.thread + (turn + more) * kernel.threads) * self._lanes for more in range(together)]
            rows = range(self._count)
            yield from [self._piece(row, start, at, with_terms=with_terms) for at in places for row in rows]

    def _load_step(self, start: Any) -> list[_Piece]:
        """A step may be too short for all the threads, so they share out the rows too."""
        kernel, shape = self._kernel, (self._count, self._stride // self._lanes)
        count = math.prod(shape)
        places = [
            kernel.unravel((kernel.thread + at).at_most(count - 1), shape) for at in range(0, count, kernel.threads)
        ]
        return [self._piece(row, start, at * self._lanes, with_terms=False) for row, at in places]

    def _piece(self, row: Any, start: Any, at: Value, *, with_terms: bool) -> _Piece:
        x, parts = self._rows.x, self._rows.parts
        if parts:
            first = (start + at).at_most(self._depth - self._lanes)
            return _Piece(
                row, at, parts.fetch(self._kernel, first // parts.size, first % parts.size, self._lanes), None
            )
        words = self._kernel.read_words(x, self._offset(row, start + at, x), self._lanes)
        return _Piece(row, at, words, self._begin(row, start + at) if with_terms and self._rows.terms else None)

    def _begin(self, row: Any, at: Value) -> Callable[..., list[Value]]:
        return begin_terms(self._kernel, self._rows.terms, functools.partial(self._offset, row, at), -1, self._lanes)

    def _values(self, words: list[Value]) -> list[Value]:
        if self._rows.parts:
            return self._rows.parts.merged(words, self._lanes)
        return storage.unpack(words, self._rows.x.dtype, self._lanes)

    def _offset(self, row: Any, at: Value, view: View) -> Any:
        start = self._kernel.offset(view, range(view.ndim - 1), self._last_row.at_most(row + self._first_row))
        return start + self._kernel.dot([at.at_most(self._depth - self._lanes)], view.strides[-1:])

    def _averages(self, means: Sequence[Any], power: int) -> list[Value]:
        """Of each row's deviations, or of their squares."""
        kernel, sums = self._kernel, [Variable(self._kernel.constant(0, F32)) for _ in means]
        for row, at, words, _ in self._held or self._load(0, self._depth, with_terms=False):
            deviations = [value - means[row] for value in self._values(words)]
            total = sum(each * each if power == 2 else each for each in deviations)
            sums[row].set(sums[row].get() + (at < self._depth).select(total, 0))
        together = math.gcd(kernel.threads, kernel.limits.subgroup_size)
        count = kernel.threads // together
        board = Shared(kernel, F32, len(sums) * count)
        for row, variable in enumerate(sums):
            total = variable.get().across(together, operator.add)
            with kernel.when((kernel.thread % together).equals(0)):
                board[kernel.thread // together + row * count] = total
        kernel.barrier()
        # A subgroup's threads share the adding up, where so many loads at once would spill.
        sharers = math.gcd(count, together) if kernel.limits.registers <= FEW_REGISTERS else 1
        first = kernel.thread % sharers if sharers > 1 else 0
        parts = [[board[first + (row * count + at)] for at in range(0, count, sharers)] for row in range(len(sums))]
        totals = [functools.reduce(operator.add, each).across(sharers, operator.add) for each in parts]
        depth = kernel.constant(self._depth, F32)
        return [total * (1 / self._depth) if power == 2 else real.divide(total, depth) for total in totals]

    def _fill(self, start: Any, pieces: Iterable[_Piece]) -> None:
        """Zeros follow the rows."""
        kernel = self._kernel
        for row, at, loaded, finish in pieces:
            values = self._values(loaded)
            if self._rows.terms:
                mean, factor = (_pick(each, row) for each in (self._means, self._factors))
                values = (finish or self._begin(row, start + at))([(value - mean) * factor for value in values])
            if not self._order:
                words = [value.bits_as(U32) for value in values]
            elif self._rows.terms or self._rows.x.dtype != storage.FLOAT16:
                words = storage.pack([values[lane] for lane in self._order], storage.FLOAT16)
            else:
                halves = [loaded[lane // 2] >> lane % 2 * 16 for lane in self._order]
                words = [low & 0xFFFF | high << 16 for low, high in zip(halves[::2], halves[1::2])]
            if self._depth % self._length:
                words = [(start + at < self._depth).select(word, 0) for word in words]
            chunk = at // self._width * self._per_run + at % self._width // self._per_chunk + row * self._pitch
            with kernel.when(at < self._length):
                self._shared[chunk if self._lanes > 1 else (chunk, at % 4)] = kernel.vector(words)
        kernel.barrier()


def _pick(values: Sequence[Any], index: Any) -> Any:
    if isinstance(index, int):
        return values[index]
    return functools.reduce(lambda old, at: index.equals(at).select(values[at], old), range(1, len(values)), values[0])
