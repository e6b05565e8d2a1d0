"""A few rows times a matrix of weights, at the speed at which memory gives the weights.

A workgroup puts the rows in shared memory, normalising them on the way if asked to. Each thread then walks along a few
of the matrix's rows, while its next weights are on their way.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan import storage
from ggml_py.backends.vulkan.block_matrices import BlockMatrix
from ggml_py.backends.vulkan.epilogue import Epilogue
from ggml_py.backends.vulkan.fragments import element_of, made_of, matrix_types
from ggml_py.backends.vulkan.kernel import Kernel, Limits
from ggml_py.backends.vulkan.runs import Run
from ggml_py.backends.vulkan.spirv import Shared, Variable, exchange
from ggml_py.backends.vulkan.staged_rows import Rows, StagedRows
from ggml_py.backends.vulkan.values import F16, F32, I32, Value, dot
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import ceil_div, product

MOST_ROWS = 8
_LANES = 8  # neighbouring threads that read one line of the cache


class _DenseRun(NamedTuple):
    words: list[Value]
    values: list[Value]

    def factors(self, kernel: Kernel) -> tuple[list[Value], None]:
        return self.values, None

    def weights(self, kernel: Kernel) -> list[Value]:
        return self.values

    def paired_words(self, kernel: Kernel) -> list[Value]:
        return self.words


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

    def fetch(self, kernel: Kernel, row: Value, first: Value, count: int) -> list[Value]:
        return kernel.read_words(self.view, kernel.dot([row, first], self.view.strides), count)

    def decode(self, fetched: list[Value], count: int) -> _DenseRun:
        return _DenseRun(fetched, storage.unpack(fetched, self.view.dtype, count))

    @property
    def pair_order(self) -> tuple[int, ...]:
        return tuple(range(8)) if self.view.dtype == storage.FLOAT16 else ()


Weights = BlockMatrix | DenseMatrix


class MatvecTiling(NamedTuple):
    rows: int  # of the first operand, at most
    columns: int  # of the result, for one workgroup
    teams: int  # that share the columns: of a few threads, or with matrices subgroups
    parts: int  # of the depth, each with as many teams
    uses_matrices: bool = False
    prefetches: bool = True  # the next weights, while it works

    def registers(self, subgroup_size: int) -> int:
        """The sums and weights of a thread's columns, and its share of the rows on their way. It errs low."""
        columns = self.columns // self.teams // (8 if self.uses_matrices else 1)
        return columns * (self.rows + 4 + 4 * self.prefetches) + 32 * self.rows // (
            self.teams * (8 if self.uses_matrices else 1)
        )


def team_lanes(limits: Limits, *, uses_matrices: bool) -> int:
    """The threads that read neighbouring runs of one row."""
    return 1 << len(limits.fragments.depth_bits) if uses_matrices and limits.fragments else _LANES


def matvec(
    kernel: Kernel,
    epilogue: Epilogue,
    tiling: MatvecTiling,
    rows: Rows,
    matrices: tuple[Weights, ...],
    chosen: View | None = None,
    is_batched: bool = False,
) -> None:
    """The matrices are alike. The first gives the epilogue's root, and a second its twin.

    With `chosen`, each row has workgroups of its own, and meets the part of the matrix that belongs to its expert.
    If it `is_batched`, the same holds for each of the result's matrices, whose parts are in order.
    """
    depth, width, count = matrices[0].depth, matrices[0].width, int(epilogue.out.shape[-1])
    group: Any = kernel.group
    first_row: Any = 0
    top: Any = 0
    stop_row = kernel.size(product(epilogue.out.shape[:-1]))
    if is_batched:
        each, batches = kernel.size(epilogue.out.shape[-2]), int(product(epilogue.out.shape[:-2]))
        batch, group = map(kernel.value, kernel.unravel(group, (batches + 1, ceil_div(count, tiling.columns))))
        first_row, top, stop_row = (
            batch * each,
            batch.at_most(batches - 1) * count,
            ((batch + 1) * each).at_most(stop_row),
        )
    if chosen:
        first_row, group = kernel.unravel(group, (chosen.size, ceil_div(count, tiling.columns)))
        place = kernel.offset(chosen, range(2), kernel.value(first_row).at_most(kernel.size(chosen.size - 1)))
        top = kernel.read(chosen, place)[0].to(I32) * count
    sums = (_MatrixSums if tiling.uses_matrices else _PlainSums)(kernel, tiling, matrices)
    lanes = team_lanes(kernel.limits, uses_matrices=tiling.uses_matrices)
    first_column, stride, my_run = (
        kernel.value(group * tiling.columns),
        tiling.parts * lanes * width,
        sums.part * lanes + sums.lane,
    )
    mine = [(first_column + column).at_most(count - 1) + top for column in sums.columns]

    def fetch(step: Any) -> list[list[Value]]:
        at = (my_run * width + step * stride).at_most((depth - 1) // width * width)
        return [matrix.fetch(kernel, row, at, width) for matrix in matrices for row in mine]

    upcoming = [list(map(Variable, fetched)) for fetched in fetch(0)] if tiling.prefetches else []
    steps = ceil_div(depth, stride)
    owners = [matrix for matrix in matrices for _ in mine]
    exit_ = _Exit(kernel, epilogue, tiling, len(matrices), (first_row, stop_row), first_column)
    staged = StagedRows(
        kernel, rows, tiling.rows, width, stride, matrices[0].pair_order if tiling.uses_matrices else (), first_row
    )
    for step in kernel.loop(0, steps, unroll=False) if steps > 1 else [0]:
        loaded = exchange(upcoming, fetch(step + 1) if steps > 1 else ()) if upcoming else fetch(step)
        staged.reach(step)
        # Past the end the last weights stand in, and must not meet the zeros if they may be infinite.
        with kernel.when(
            my_run * width + step * stride < depth if depth % stride and not kernel.checks_range else None
        ):
            runs = [matrix.decode(each, width) for matrix, each in zip(owners, loaded)]
            sums.add(runs, functools.partial(staged.read, step, my_run))
    sums.spill(exit_)
    exit_.finish()


class _Exit:
    """The parts of each sum meet in shared memory, where one thread finishes it."""

    def __init__(
        self,
        kernel: Kernel,
        epilogue: Epilogue,
        tiling: MatvecTiling,
        roots: int,
        span: tuple[Any, Any],
        first_column: Value,
    ):
        self._kernel, self._tiling, self._roots = kernel, tiling, roots
        self._results, out = tiling.rows * tiling.columns, epilogue.out
        self._board = Shared(kernel, F32, roots * tiling.parts * self._results)
        (first_row, rows), columns = span, int(out.shape[-1])
        self._mine = []
        for first in range(0, self._results, kernel.threads):  # its other operands are loaded while the sums are made
            at = kernel.thread + first
            row, column = at // tiling.columns + first_row, first_column + at % tiling.columns
            positions = [(range(out.ndim - 1), row.at_most(rows - 1)), ((out.ndim - 1,), column.at_most(columns - 1))]
            self._mine.append(
                (at, (at < self._results) & (row < rows) & (column < columns), epilogue.begin(kernel, positions, 1))
            )

    def put(self, root: int, part: Any, row: Any, column: Any, total: Value) -> None:
        self._board[(root * self._tiling.parts + part) * self._results + row * self._tiling.columns + column] = total

    def finish(self) -> None:
        parts = self._tiling.parts
        self._kernel.barrier()
        for at, is_inside, finish in self._mine:
            with self._kernel.when(is_inside):
                sums = [
                    [sum(self._board[at + (root * parts + part) * self._results] for part in range(parts))]
                    for root in range(self._roots)
                ]
                finish(*sums, check_root=True)


Reader = Callable[[Any, int], list[Value]]  # from a row and a chunk of the thread's run, to its words


class _PlainSums:
    """In float32. A block's scale multiplies its sum, if it would be noticed that the sum overflows without."""

    def __init__(self, kernel: Kernel, tiling: MatvecTiling, matrices: Sequence[Weights]) -> None:
        self._kernel, self._rows, kernel.threads = kernel, tiling.rows, _LANES * tiling.teams * tiling.parts
        self.part, team, self.lane = kernel.unravel(kernel.thread, (tiling.parts, tiling.teams, _LANES))
        self.columns = [team + at for at in range(0, tiling.columns, tiling.teams)]
        zero = kernel.constant(0, F32)
        self._sums = [[Variable(zero) for _ in range(tiling.rows)] for _ in matrices for _ in self.columns]

    def add(self, runs: Sequence[Run | _DenseRun], read: Reader) -> None:
        kernel = self._kernel
        weights, scales = zip(
            *(run.factors(kernel) if kernel.checks_range else (run.weights(kernel), None) for run in runs)
        )
        partial: list[list[Any]] = [
            [variable.get() if scale is None else None for variable in each] for each, scale in zip(self._sums, scales)
        ]
        for chunk, row in itertools.product(range(len(weights[0]) // 4), range(self._rows)):
            values = [word.bits_as(F32) for word in read(row, chunk)]
            for own, totals in zip(weights, partial):
                totals[row] = dot(own[4 * chunk :], values, totals[row])
        for variables, totals, scale in zip(self._sums, partial, scales):
            for variable, total in zip(variables, totals):
                variable.set(total if scale is None else total.call("Fma", scale, variable.get()))

    def spill(self, exit_: _Exit) -> None:
        totals = [[variable.get().across(_LANES, operator.add) for variable in each] for each in self._sums]
        with self._kernel.when(self.lane.equals(0)):
            for number, each in enumerate(totals):
                root, at = divmod(number, len(self.columns))
                for row, total in enumerate(each):
                    exit_.put(root, self.part, row, self.columns[at], total)


class _MatrixSums:
    """In float16. The weights are the left operand, and the rows the right one's columns.

    A sum's terms may come in any order, so a thread puts its own run wherever it holds elements of both.
    """

    def __init__(self, kernel: Kernel, tiling: MatvecTiling, matrices: Sequence[Weights]) -> None:
        limits = kernel.limits
        assert limits.matrix
        assert limits.fragments
        self._kernel, self._rows, self._matrices, self._fragments = kernel, tiling.rows, matrices, limits.fragments
        self._types, m, left = matrix_types(limits.matrix), limits.matrix[0], limits.fragments.left
        kernel.threads = limits.subgroup_size * tiling.teams * tiling.parts
        self.part, team, self._thread = kernel.unravel(
            kernel.thread, (tiling.parts, tiling.teams, limits.subgroup_size)
        )
        self.lane = sum((self._thread >> bit & 1) << at for at, bit in enumerate(limits.fragments.depth_bits))
        self._tiles = [team * m + at for at in range(0, tiling.columns, tiling.teams * m)]
        corner = left.corner(self._thread, 0)
        self.columns = [tile + corner + offset for tile in self._tiles for offset in left.offsets(0)]
        self._sums = [Variable(kernel.constant(0, self._types[2])) for _ in matrices for _ in self._tiles]

    def add(self, runs: Sequence[Run | _DenseRun], read: Reader) -> None:
        kernel, (left, right, _), width = self._kernel, self._fragments, self._matrices[0].width
        weights = [_halves(run.paired_words(kernel)) for run in runs]
        corner, rows = right.corner(self._thread, 1), {}
        for offset in (each for each in right.offsets(1) if each < self._rows):
            row = kernel.value(corner + offset).at_most(self._rows - 1)
            rows[offset] = _halves([word for chunk in range(width // 8) for word in read(row, chunk)])
        heights, depths = left.offsets(0), left.offsets(1)
        for first in range(0, width, len(depths)):
            place = {depth: first + at for at, depth in enumerate(depths)}
            b = made_of(kernel, self._types[1], [rows[n][place[k]] if n in rows else None for k, n in right.by_element])
            for number, variable in enumerate(self._sums):
                own = dict(zip(heights, weights[number * len(heights) :]))
                a = made_of(kernel, self._types[0], [own[m][place[k]] for m, k in left.by_element])
                variable.set(kernel.emit("CooperativeMatrixMulAddKHR", self._types[2], a, b, variable.get()))

    def spill(self, exit_: _Exit) -> None:
        kernel, fragment = self._kernel, self._fragments.sums
        first_column, first_row = (kernel.value(fragment.corner(self._thread, axis)) for axis in (0, 1))
        for number, variable in enumerate(self._sums):
            (root, tile), matrix = divmod(number, len(self._tiles)), variable.get()
            for at, (column, row) in enumerate(fragment.by_element):
                if row < self._rows:
                    total = element_of(matrix, at)
                    with kernel.when(first_row + row < self._rows):
                        exit_.put(root, self.part, first_row + row, self._tiles[tile] + first_column + column, total)


def _halves(words: Sequence[Value]) -> list[Value]:
    return [half for word in words for half in word.bits_as(F16.times(2)).parts()]
