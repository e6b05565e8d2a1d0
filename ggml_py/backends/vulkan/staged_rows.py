"""The few rows of a matrix-vector product, on their way into shared memory. They may be normalised on the way."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan import storage
from ggml_py.backends.vulkan import transcendental as real
from ggml_py.backends.vulkan.epilogue import Term, begin_terms
from ggml_py.backends.vulkan.kernel import Kernel
from ggml_py.backends.vulkan.spirv import Shared, Variable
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


class _Piece(NamedTuple):
    row: int
    at: Value  # from the start of what is staged. It may lie past the end.
    values: list[Value]
    finish: Callable[..., list[Value]] | None


def chunks_per_run(width: int, *, is_half: bool) -> int:
    """Of 16 bytes. An odd number spreads neighbouring threads' runs over the banks."""
    return width // (8 if is_half else 4) | 1


def most_chunks(shared_bytes: int) -> int:
    return shared_bytes * 3 // 4 // 16


class StagedRows:
    """A step is a `stride` of the depth, of which each thread has a run of `width`. As many as fit are staged at once.

    With an `order`, they are float16, and each eight neighbours lie in that order.
    """

    def __init__(self, kernel: Kernel, rows: Rows, count: int, width: int, stride: int, order: Sequence[int]) -> None:
        self._kernel, self._rows, self._width, self._stride, self._order = kernel, rows, width, stride, order
        self._depth, self._per_run = int(rows.x.shape[-1]), chunks_per_run(width, is_half=bool(order))
        steps, per_step = ceil_div(self._depth, stride), stride // width * self._per_run
        room = most_chunks(kernel.limits.shared_bytes) // (count * per_step)
        self._steps = ceil_div(steps, ceil_div(steps, max(room, 1)))
        self._is_whole = self._steps == steps
        self._pitch = self._steps * per_step + (4 - self._steps * per_step) % 8
        self._shared = Shared(kernel, U32.times(4), count * self._pitch)
        last = kernel.size(product(rows.x.shape[:-1]) - 1)
        self._numbers = [kernel.value(last).at_most(row) for row in range(count)]
        self._per_chunk = 8 if order else 4
        self._lanes = self._per_chunk if self._depth % self._per_chunk == 0 else 1
        self._length = self._steps * stride

        # Loads that are begun together wait together, so short rows stay in registers until their norm is known.
        is_held = self._is_whole and self._turns(self._length) * count <= _MOST_UNROLLED
        self._held = list(self._load(0, self._length)) if is_held else None
        if rows.terms:
            self._means = self._averages([0] * count, 1) if rows.centre else [0] * count
            self._factors = [(each + rows.epsilon).call("InverseSqrt") for each in self._averages(self._means, 2)]
        if self._is_whole:
            self._fill(0)

    def reach(self, step: Any) -> None:
        if not self._is_whole:
            with self._kernel.when((step % self._steps).equals(0)):
                self._kernel.barrier()
                self._fill(step * self._stride)

    def read(self, step: Any, run: Value, row: Any, chunk: int) -> list[Value]:
        """Four words of one of the step's runs."""
        runs_before = (step if self._is_whole else step % self._steps) * (self._stride // self._width) + run
        return self._shared[runs_before * self._per_run + (row * self._pitch + chunk)].parts()

    def _turns(self, length: int) -> int:
        return ceil_div(length, self._kernel.threads * self._lanes)

    def _load(self, start: Any, length: int, *, with_terms: bool = True) -> Iterator[_Piece]:
        """This thread's share of so many elements of each row."""
        kernel, (x, terms, *_), turns = self._kernel, self._rows, self._turns(length)
        together = ceil_div(turns, ceil_div(turns * len(self._numbers), _MOST_UNROLLED))
        for turn in kernel.loop(0, turns, together, unroll=False) if together < turns else [0]:
            pieces = []
            for more in range(together):
                at = (kernel.thread + (turn + more) * kernel.threads) * self._lanes
                for row, number in enumerate(self._numbers):
                    offset = functools.partial(self._offset, number, start + at)
                    finish = begin_terms(kernel, terms, offset, -1, self._lanes) if terms and with_terms else None
                    pieces.append(_Piece(row, at, kernel.read(x, offset(x), -1, self._lanes), finish))
            yield from pieces

    def _offset(self, row: Value, at: Value, view: View) -> Any:
        start = self._kernel.offset(view, range(view.ndim - 1), row)
        return start + self._kernel.dot([at.at_most(self._depth - self._lanes)], view.strides[-1:])

    def _averages(self, means: Sequence[Any], power: int) -> list[Value]:
        """Of each row's deviations, or of their squares."""
        kernel, sums = self._kernel, [Variable(self._kernel.constant(0, F32)) for _ in means]
        for row, at, values, _ in self._held or self._load(0, self._depth, with_terms=False):
            deviations = [value - means[row] for value in values]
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
        parts = [[board[row * count + at] for at in range(count)] for row in range(len(sums))]
        totals, depth = [functools.reduce(operator.add, each) for each in parts], kernel.constant(self._depth, F32)
        return [total * (1 / self._depth) if power == 2 else real.divide(total, depth) for total in totals]

    def _fill(self, start: Any) -> None:
        """Zeros follow the rows."""
        kernel = self._kernel
        for row, at, values, finish in self._held or self._load(start, self._length):
            if finish:
                values = finish([(value - self._means[row]) * self._factors[row] for value in values])
            if self._order:
                words = storage.pack([values[lane] for lane in self._order], storage.FLOAT16)
            else:
                words = [value.bits_as(U32) for value in values]
            if self._depth % self._length:
                words = [(start + at < self._depth).select(word, 0) for word in words]
            chunk = at // self._width * self._per_run + at % self._width // self._per_chunk + row * self._pitch
            with kernel.when(at < self._length):
                self._shared[chunk if self._lanes > 1 else (chunk, at % 4)] = kernel.vector(words)
        kernel.barrier()
