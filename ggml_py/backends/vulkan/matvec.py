"""A few rows times a matrix of weights, at the speed at which memory gives the weights.

A workgroup puts the rows in shared memory, normalising them on the way if asked to. Each thread then walks along a few
of the matrix's rows, while its next weights are on their way.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan import storage
from ggml_py.backends.vulkan import transcendental as real
from ggml_py.backends.vulkan.block_matrices import BlockMatrix, Run
from ggml_py.backends.vulkan.epilogue import Epilogue, Term, begin_terms
from ggml_py.backends.vulkan.kernel import Kernel, Limits
from ggml_py.backends.vulkan.spirv import Shared, Variable
from ggml_py.backends.vulkan.values import F32, Value
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import ceil_div, product

MOST_ROWS = 8
_LANES = 8  # neighbouring threads that read one line of the cache
_STAGED_BYTES = 36 << 10
_MOST_UNROLLED = 8  # loads of the rows that a thread makes at once


class DenseMatrix(NamedTuple):
    """Read as a `BlockMatrix` is. Its rows are multiples of 16 bytes."""

    view: View

    @property
    def rows(self) -> int:
        return int(self.view.shape[0])

    @property
    def depth(self) -> int:
        return int(self.view.shape[1])

    @property
    def width(self) -> int:
        return 16 // self.view.dtype.itemsize

    def fetch(self, kernel: Kernel, row: Value, first: Value, count: int) -> Run:
        return Run(kernel.read_words(self.view, kernel.dot([row, first], self.view.strides), count))

    def unscaled(self, run: Run, count: int) -> list[Value]:
        return storage.unpack(run.words, self.view.dtype, count)


Weights = BlockMatrix | DenseMatrix


class Rows(NamedTuple):
    """The first operand: `x`, or a prologue of elementwise terms whose root is `x` normalised."""

    x: View
    terms: tuple[Term, ...] = ()
    epsilon: float = 0.0
    centre: bool = False


class MatvecTiling(NamedTuple):
    rows: int  # of the first operand, at most
    each: int  # rows of a matrix, for one thread
    teams: int  # of lanes, with rows of their own
    parts: int  # of the depth, each with as many teams
    ahead: int = 1  # loads of each row that are on their way

    @property
    def columns(self) -> int:
        """Of the result, for one workgroup."""
        return self.each * self.teams


def choose_tiling(limits: Limits, rows: int, matrices: Sequence[Weights]) -> MatvecTiling:
    """A workgroup's results share the work of staging, so it takes as many as still leave every core busy."""
    matrix, rows = matrices[0], 1 << (rows - 1).bit_length()
    if limits.is_software:
        return MatvecTiling(rows, 1, 4, 2 if matrix.depth > 256 else 1)
    loads = ceil_div(matrix.depth, matrix.width * _LANES)
    per_core = matrix.rows / limits.core_count
    columns = min(max(4, 1 << int(math.log2(max(per_core / 1.5, 1)))), 64 // len(matrices))
    each = min(columns // 4, 4 // len(matrices))
    teams = columns // each
    most_parts = min(256 // (teams * _LANES), _STAGED_BYTES // (5 * rows * matrix.width * _LANES))
    return MatvecTiling(rows, each, teams, ceil_div(loads, ceil_div(loads, most_parts)))


def matvec(
    kernel: Kernel, epilogue: Epilogue, tiling: MatvecTiling, rows: Rows, matrices: tuple[Weights, ...], checks: bool
) -> None:
    """The matrices are alike. The first gives the epilogue's root, and a second its twin.

    With `checks`, a sum that is not finite is reported.
    """
    kernel.threads = _LANES * tiling.teams * tiling.parts
    depth, width, count = matrices[0].depth, matrices[0].width, matrices[0].rows
    lane, team, part = kernel.unravel(kernel.thread, (tiling.parts, tiling.teams, _LANES))[::-1]
    first_column, stride = kernel.group * tiling.columns, tiling.parts * _LANES * width
    mine = [
        (matrix, (first_column + team + at * tiling.teams).at_most(count - 1))
        for matrix in matrices
        for at in range(tiling.each)
    ]
    first, steps = (part * _LANES + lane) * width, ceil_div(depth, stride)

    def fetch(step: Any) -> list[Run]:
        at = (first + step * stride).at_most((depth - 1) // width * width)
        return [matrix.fetch(kernel, row, at, width) for matrix, row in mine]

    ahead = min(tiling.ahead, steps)
    queue = [[_Held(run) for run in fetch(step)] for step in range(ahead)]
    exit_ = _Exit(kernel, epilogue, tiling, len(matrices), first_column)
    staged = _Staged(kernel, rows, tiling.rows, width, stride, steps)
    sums = [[Variable(kernel.constant(0, F32)) for _ in range(tiling.rows)] for _ in mine]
    for step in kernel.loop(0, steps, unroll=False) if steps > 1 else [0]:
        runs = [held.get() for held in queue[0]]
        upcoming = [[held.get() for held in each] for each in queue[1:]] + [fetch(step + ahead)] * (steps > ahead)
        for each, fetched in zip(queue, upcoming):
            for held, run in zip(each, fetched):
                held.set(run)
        staged.reach(step)
        with kernel.when(first + step * stride < depth if depth % stride else None):
            _accumulate(sums, [matrix for matrix, _ in mine], runs, staged.read(step, first))
    totals = [[variable.get().across(_LANES, operator.add) for variable in each] for each in sums]
    exit_.finish(totals, lane, team, part, checks)


def _accumulate(
    sums: list[list[Variable]], matrices: list[Weights], runs: list[Run], pieces: Iterator[list[list[Value]]]
) -> None:
    """`pieces` give four elements of each row at a time."""
    weights = [matrix.unscaled(run, matrix.width) for matrix, run in zip(matrices, runs)]
    partial: list[list[Any]] = [
        [variable.get() if run.scale is None else None for variable in each] for each, run in zip(sums, runs)
    ]
    for at, piece in enumerate(pieces):
        for own, totals in zip(weights, partial):
            for row, values in enumerate(piece):
                for weight, value in zip(own[4 * at :], values):
                    totals[row] = weight * value if totals[row] is None else weight.call("Fma", value, totals[row])
    for variables, totals, run in zip(sums, partial, runs):
        for variable, total in zip(variables, totals):
            variable.set(total if run.scale is None else total.call("Fma", run.scale, variable.get()))


class _Held:
    """A run, from one step of a loop to the next."""

    def __init__(self, run: Run) -> None:
        self._words = [Variable(word) for word in run.words]
        self._numbers = [Variable(number) for number in run[1:] if isinstance(number, Value)]

    def get(self) -> Run:
        return Run([word.get() for word in self._words], *(number.get() for number in self._numbers))

    def set(self, run: Run) -> None:
        for variable, value in zip(self._words + self._numbers, (*run.words, *run[1:])):
            variable.set(value)  # type: ignore[arg-type]


class _Staged:
    """As many steps' worth of the rows as fit in shared memory. A gap after each thread's run spreads the banks."""

    def __init__(self, kernel: Kernel, rows: Rows, count: int, width: int, stride: int, steps: int) -> None:
        self._kernel, self._rows, self._width, self._stride = kernel, rows, width, stride
        self._depth, self._per_run = int(rows.x.shape[-1]), width // 4 | 1
        per_step = stride // width * self._per_run
        room = min(_STAGED_BYTES, kernel.limits.shared_bytes * 3 // 4) // (16 * count * per_step)
        self._steps = ceil_div(steps, ceil_div(steps, max(room, 1)))
        self._pitch, self._is_whole = self._steps * per_step, self._steps == steps
        self._shared = Shared(kernel, F32.times(4), count * self._pitch)
        last = kernel.size(product(rows.x.shape[:-1]) - 1)
        self._numbers = [kernel.value(last).at_most(row) for row in range(count)]
        self._lanes = 4 if self._depth % 4 == 0 else 1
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

    def read(self, step: Any, first: Value) -> Iterator[list[list[Value]]]:
        start = ((step if self._is_whole else step % self._steps) * self._stride + first) // self._width * self._per_run
        for at in range(self._width // 4):
            yield [self._shared[start + (row * self._pitch + at)].parts() for row in range(len(self._numbers))]

    def _places(self, length: int) -> Iterator[Value]:
        """This thread's share of so many elements. It may reach past them."""
        kernel, stride = self._kernel, self._kernel.threads * self._lanes
        turns = ceil_div(length, stride)
        together = ceil_div(turns, ceil_div(turns * len(self._numbers), _MOST_UNROLLED))
        for turn in kernel.loop(0, turns, together, unroll=False) if together < turns else [0]:
            yield from (kernel.thread * self._lanes + (turn + at) * stride for at in range(together))

    def _offset(self, row: Value, at: Value, view: View) -> Any:
        start = self._kernel.offset(view, range(view.ndim - 1), row)
        return start + self._kernel.dot([at.at_most(self._depth - self._lanes)], view.strides[-1:])

    def _load(self, row: Value, at: Value) -> list[Value]:
        return self._kernel.read(self._rows.x, self._offset(row, at, self._rows.x), -1, self._lanes)

    def _averages(self, means: Sequence[Any], power: int) -> list[Value]:
        """Of each row's deviations, or of their squares."""
        kernel, sums = self._kernel, [Variable(self._kernel.constant(0, F32)) for _ in means]
        for at in self._places(self._depth):
            for row, mean, variable in zip(self._numbers, means, sums):
                deviations = [value - mean for value in self._load(row, at)]
                total = sum(each * each if power == 2 else each for each in deviations)
                variable.set(variable.get() + (at < self._depth).select(total, 0))
        together = math.gcd(kernel.threads, kernel.limits.subgroup_size)
        count = kernel.threads // together
        board = Shared(kernel, F32, len(sums) * count)
        for number, variable in enumerate(sums):
            total = variable.get().across(together, operator.add)
            with kernel.when((kernel.thread % together).equals(0)):
                board[kernel.thread // together + number * count] = total
        kernel.barrier()
        totals = (
            functools.reduce(operator.add, (board[row * count + at] for at in range(count))) for row in range(len(sums))
        )
        depth = kernel.constant(self._depth, F32)
        return [total * (1 / self._depth) if power == 2 else real.divide(total, depth) for total in totals]

    def _fill(self, start: Any) -> None:
        kernel, terms, length = self._kernel, self._rows.terms, self._steps * self._stride
        length = min(length, ceil_div(self._depth, self._width) * self._width)
        for at in self._places(length):
            for number, row in enumerate(self._numbers):
                values = self._load(row, start + at)
                if terms:
                    finish = begin_terms(
                        kernel, terms, functools.partial(self._offset, row, start + at), -1, self._lanes
                    )
                    values = finish([(value - self._means[number]) * self._factors[number] for value in values])
                if self._depth % self._width:
                    values = [(start + at < self._depth).select(value, 0) for value in values]
                chunk = at // self._width * self._per_run + at % self._width // 4 + number * self._pitch
                with kernel.when(at < length):
                    self._shared[chunk if self._lanes == 4 else (chunk, at % 4)] = kernel.vector(values)
        kernel.barrier()


class _Exit:
    """The parts of each sum meet in shared memory, where one thread finishes it."""

    def __init__(self, kernel: Kernel, epilogue: Epilogue, tiling: MatvecTiling, roots: int, first_column: Value):
        self._kernel, self._tiling, self._roots = kernel, tiling, roots
        self._results, out = tiling.rows * tiling.columns, epilogue.out
        rows, columns = kernel.size(product(out.shape[:-1])), int(out.shape[-1])
        self._mine = []
        for first in range(0, self._results, kernel.threads):  # its other operands are loaded while the sums are made
            at = kernel.thread + first
            row, column = at // tiling.columns, first_column + at % tiling.columns
            positions = [(range(out.ndim - 1), row.at_most(rows - 1)), ((out.ndim - 1,), column.at_most(columns - 1))]
            self._mine.append((at, (row < rows) & (column < columns), epilogue.begin(kernel, positions, 1)))

    def finish(self, totals: list[list[Value]], lane: Any, team: Any, part: Any, checks: bool) -> None:
        kernel, tiling, results = self._kernel, self._tiling, self._results
        board = Shared(kernel, F32, self._roots * tiling.parts * results)
        with kernel.when(lane.equals(0)):
            for number, each in enumerate(totals):
                root, at = divmod(number, tiling.each)
                for row, total in enumerate(each):
                    place = root * tiling.parts * results + row * tiling.columns + at * tiling.teams
                    board[part * results + team + place] = total
        kernel.barrier()
        for mine, is_inside, finish in self._mine:
            with kernel.when(is_inside):
                sums = [
                    [sum(board[mine + (root * tiling.parts + each) * results] for each in range(tiling.parts))]
                    for root in range(self._roots)
                ]
                finish(*sums, check_root=checks)
