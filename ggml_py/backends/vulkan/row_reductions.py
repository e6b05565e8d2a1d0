"""Kernels in which a team of threads shares a row: reductions, softmax, normalisation and thin matmuls."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan import transcendental as real
from ggml_py.backends.vulkan.epilogue import Epilogue
from ggml_py.backends.vulkan.kernel import THREADS, Kernel, Limits, is_aligned
from ggml_py.backends.vulkan.pointwise import COMBINE, sort_key, start_of
from ggml_py.backends.vulkan.spirv import Shared, Variable
from ggml_py.backends.vulkan.values import F32, I64, Value
from ggml_py.compiler.checks import Fault
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import Dim, Size, ceil_div, hint, product, same

_MOST_HELD = 32  # values that a thread keeps in registers between passes
_SMALLEST_FLOAT16, _LARGEST_OFFSET = 2.0**-14, 8  # the latter in standard deviations


class RowReduction(NamedTuple):
    """How rows are dealt out. Where neighbouring rows are neighbours in memory, so are their threads."""

    kept: tuple[int, ...]
    along: tuple[int, ...]
    size: int
    lanes: int
    interleaved: bool

    @classmethod
    def choose(cls, views: Sequence[View], along: Sequence[int], limits: Limits) -> "RowReduction":
        main = views[-1]
        moving = [axis for axis in main.order if not same(main.shape[axis], 1)]
        kept, along = (tuple(axis for axis in moving if (axis in along) == inside) for inside in (False, True))
        interleaved = bool(kept) and bool(along) and same(main.strides[kept[-1]], 1)
        lanes = 4 if along and all(is_aligned(view, along[-1], 4) for view in views) else 1
        rows, length = (product(main.shape[axis] for axis in axes) for axes in (kept, along))
        # A fixed length tells how many threads are useful. Otherwise today's length is a fair guess.
        useful = 1 << max(hint(length) // lanes - 1, 0).bit_length()
        few_rows = rows < 32 * limits.core_count
        if interleaved:
            return cls(kept, along, min(useful, 32 if few_rows else 4), lanes, True)
        if isinstance(length, Size):
            return cls(kept, along, THREADS if few_rows and length > 512 else limits.subgroup_size, lanes, False)
        busy = max(useful // (2 if few_rows else 8), min(useful, limits.subgroup_size))
        return cls(kept, along, min(busy, THREADS), lanes, False)

    def groups(self, view: View) -> Dim:
        return ceil_div(product(view.shape[axis] for axis in self.kept), THREADS // self.size)


class Team:
    """The threads that share one row."""

    def __init__(self, kernel: Kernel, reduction: RowReduction, x: View) -> None:
        self.kernel, self.reduction = kernel, reduction
        self._per_group = per_group = THREADS // reduction.size
        self._slot, self.member = (
            (kernel.thread % per_group, kernel.thread // per_group)
            if reduction.interleaved
            else (kernel.thread // reduction.size, kernel.thread % reduction.size)
        )
        rows, self.length = (product(x.shape[axis] for axis in axes) for axes in (reduction.kept, reduction.along))
        row = kernel.group * per_group + self._slot
        self.has_row, self.row = row < kernel.size(rows), row.at_most(kernel.size(rows - 1))
        self._held: dict[View, list[list[Value]]] = {}

    def _read(self, view: View, at: Value) -> list[Value]:
        kernel, (kept, along, _, lanes, _) = self.kernel, self.reduction
        offset = kernel.offset(view, kept, self.row) + kernel.offset(view, along, at)
        return kernel.read(view, offset, along[-1] if along else 0, lanes)

    def share(self, *views: View, hold: bool = False) -> Iterator[tuple[Any, ...]]:
        """This thread's share of the row: a position, then the lanes of each view there."""
        kernel, first, step = (
            self.kernel,
            self.member * self.reduction.lanes,
            self.reduction.size * self.reduction.lanes,
        )
        if not hold or isinstance(self.length, Size) or self.length > _MOST_HELD * self.reduction.size:
            short = not isinstance(self.length, Size) and self.length <= 8 * step
            if short and self.length % step == 0:
                for at in kernel.loop(0, self.length, step, unroll=True):
                    yield first + at, *(self._read(view, first + at) for view in views)
                return
            for at in kernel.loop(first, kernel.size(self.length), step):
                yield at, *(self._read(view, at) for view in views)
            return
        (view,) = views
        starts = range(0, self.length, step)
        if view not in self._held:
            self._held[view] = [
                self._read(view, (first + at).at_most(self.length - self.reduction.lanes)) for at in starts
            ]
        for start, values in zip(starts, self._held[view]):
            with kernel.when(first + start < self.length if start + step > self.length else None):
                yield first + start, values

    def combine(self, values: Sequence[Value], merge: Callable[..., Sequence[Value]]) -> Sequence[Value]:
        """Every member gets the team's result."""
        kernel, reduction = self.kernel, self.reduction
        together = 1 if reduction.interleaved else min(reduction.size, kernel.limits.subgroup_size)
        for bit in range(together.bit_length() - 1):
            values = merge(values, [value.shuffle_xor(1 << bit) for value in values])
        if (count := reduction.size // together) == 1:
            return values
        boards = [Shared(kernel, value.type, count * self._per_group) for value in values]
        with kernel.when((self.member % together).equals(0)):
            for board, value in zip(boards, values):
                board[self.member // together * self._per_group + self._slot] = value
        kernel.barrier()
        return functools.reduce(
            merge, ([board[self._slot + at * self._per_group] for board in boards] for at in range(count))
        )

    def total(self, kind: str, views: Sequence[View], term: Callable[..., Value], *, hold: bool = False) -> Value:
        combine = COMBINE[kind]
        result = Variable(start_of(self.kernel, kind, views[0]))
        for _, *operands in self.share(*views, hold=hold):
            result.set(combine(result.get(), functools.reduce(combine, map(term, *operands))))
        (value,) = self.combine([result.get()], lambda a, b: [combine(*a, *b)])
        if kind == "mean":
            return real.divide(value, self.kernel.value(self.kernel.size(self.length)).to(F32))
        return value

    def store_one(self, epilogue: Epilogue, value: Value) -> None:
        with self.kernel.when(self.has_row & self.member.equals(0)):
            epilogue.store(self.kernel, [(self.reduction.kept, self.row)], [value])

    def store_row(self, epilogue: Epilogue, x: View, term: Callable[[Value], Value]) -> None:
        with self.kernel.when(self.has_row):
            for at, values in self.share(x, hold=True):
                positions = [(self.reduction.kept, self.row), (self.reduction.along, at)]
                epilogue.store(self.kernel, positions, list(map(term, values)), self.reduction.lanes)


def reduce(kernel: Kernel, epilogue: Epilogue, reduction: RowReduction, kind: str, *factors: View) -> None:
    """Of the product of the factors. The result has their kept axes."""
    team = Team(kernel, reduction, factors[0])
    value = team.total(kind, factors, lambda *values: functools.reduce(operator.mul, values))
    if kernel.checks_range and len(factors) > 1:
        kernel.fail(~real.is_finite(value), Fault.RANGE)
    team.store_one(epilogue, value)


def find(kernel: Kernel, epilogue: Epilogue, reduction: RowReduction, kind: str, x: View) -> None:
    """The first largest or smallest. As in numpy, NaN is both."""

    def key_of(value: Value) -> Value:
        return sort_key(value) if kind == "argmax" else sort_key(-value) if value.type == F32 else ~sort_key(value)

    def better(a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        second = (b[0] > a[0]) | (b[0].equals(a[0]) & (b[1] < a[1]))
        return [second.select(new, old) for old, new in zip(a, b)]

    team = Team(kernel, reduction, x)
    best = [Variable(key_of(kernel.read(x, kernel.offset(x, reduction.kept, team.row))[0])), Variable(kernel.value(0))]
    for at, values in team.share(x):
        for lane, value in enumerate(values):
            for variable, new in zip(best, better([each.get() for each in best], [key_of(value), at + lane])):
                variable.set(new)
    team.store_one(epilogue, team.combine([each.get() for each in best], better)[1].to(I64))


def softmax(kernel: Kernel, epilogue: Epilogue, reduction: RowReduction, x: View) -> None:
    team = Team(kernel, reduction, x)
    peak = team.total("max", [x], lambda value: value, hold=True)
    scale = 1 / team.total("sum", [x], lambda value: real.exp(value - peak), hold=True)
    team.store_row(epilogue, x, lambda value: real.exp(value - peak) * scale)


def normalize(
    kernel: Kernel, epilogue: Epilogue, reduction: RowReduction, x: View, epsilon: float, centre: bool, checks: bool
) -> None:
    """The mean comes off before anything is squared, so a large one costs no accuracy."""
    team = Team(kernel, reduction, x)
    mean = team.total("mean", [x], lambda value: value, hold=True) if centre else 0
    variance = team.total("mean", [x], lambda value: (value - mean) * (value - mean), hold=True)
    scale = (variance + epsilon).call("InverseSqrt")
    if checks:
        check_rounding(kernel, kernel.value(mean, F32), scale)
    team.store_row(epilogue, x, lambda value: (value - mean) * scale)


def check_rounding(kernel: Kernel, mean: Value, scale: Value) -> None:
    """A norm would enlarge the rounding of a float16 row that lies far from 0, or among the subnormals."""
    kernel.fail(~((abs(mean) + _SMALLEST_FLOAT16) * scale <= _LARGEST_OFFSET), Fault.RANGE)
