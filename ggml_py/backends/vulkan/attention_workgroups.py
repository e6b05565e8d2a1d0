"""What a workgroup of flash attention does with matrices. A softmax needs each score in a thread that knows its row."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ggml_py.backends.vulkan import transcendental as real
from ggml_py.backends.vulkan.attention_tilings import LARGEST_SPLIT_WEIGHT, AttentionTiling, Layout
from ggml_py.backends.vulkan.epilogue import Epilogue
from ggml_py.backends.vulkan.fragments import element_of, made_of
from ggml_py.backends.vulkan.kernel import Kernel
from ggml_py.backends.vulkan.masks import FlashMask, QueryBlock
from ggml_py.backends.vulkan.repair import FLOOR_PER_NORM, Floors, Repairs
from ggml_py.backends.vulkan.spirv import Shared, Variable
from ggml_py.backends.vulkan.tiled_matmul import Matrices
from ggml_py.backends.vulkan.tiles import Fetched, Matrix, Tile, element, to_planes
from ggml_py.backends.vulkan.values import F16, F32, U32, Value
from ggml_py.compiler.views import View

Operand = list[list[Value]]  # a row of matrices, each in its parts
Scores = Sequence[list[Value]]  # for each of a thread's rows


class Workgroup:
    """Its queries are strips, of one matrix's rows for each subgroup.

    Results leave through shared memory, where a few threads share each row, eight columns at a time.
    """

    rows: list[Value]  # of the scores that a thread has
    _keys: list[Value]  # and their columns,
    _run: int  # of which so many are neighbours
    _sharer_bits: Sequence[int]  # of the numbers of the threads that have the same rows

    def __init__(
        self, kernel: Kernel, blocks: AttentionTiling, q: View, k: View, v: View, mask: FlashMask, scale: float
    ) -> None:
        self._kernel, self._blocks, self._rank, self._scale = kernel, blocks, q.ndim - 2, scale
        self._matrices, subgroup_size = Matrices(kernel.limits, blocks.arithmetic), kernel.limits.subgroup_size
        self._strip = blocks.subgroups * self._matrices.m
        self._layout = Layout(blocks, self._strip, *(Matrix(view, self._rank) for view in (q, k, v.swap_last_axes())))
        self._nothing = kernel.constant(0, self._matrices.sum_type)
        kernel.threads = blocks.subgroups * subgroup_size
        self._shared = Shared(kernel, U32.times(4), self._layout.chunks)
        self.block = QueryBlock(kernel, kernel.group, blocks.queries, q, k, mask)
        self._sharers = subgroup_size // self._matrices.m
        self._top = kernel.thread // subgroup_size * self._matrices.m  # the subgroup's first row
        self._row = kernel.thread // self._sharers
        self._columns = [kernel.thread % self._sharers * 8 + at for at in range(0, blocks.keys, 8 * self._sharers)]

    def scores(self) -> Scores:
        raise NotImplementedError

    def add_values(self, decays: Sequence[Value], weights: Scores) -> None:
        """sums = sums · decays + weights @ values."""
        raise NotImplementedError

    def finish(self, epilogue: Epilogue, peaks: list[Value], totals: list[Value], zero_nan: bool) -> None:
        raise NotImplementedError

    def start(self, first_key: Value) -> None:
        """Bring in the queries, and the first keys and values."""
        kernel, layout, strips = self._kernel, self._layout, range(0, self._blocks.queries, self._strip)
        layout.q.aim(kernel, self.block.batch, self.block.first)
        layout.v.aim(kernel, self.block.batch, 0)
        if self._blocks.arithmetic == "split":
            self._floors = Floors(kernel, layout.v)
        fetched, upcoming = layout.q.fetch(0), self.fetch(first_key)
        layout.q.keep(fetched, self._shared, 0)
        kernel.barrier()
        self._queries = [self._left(layout.q, 0, self._top + strip) for strip in strips]
        self._sums = [[Variable(self._nothing) for _ in range(0, layout.v.rows, self._matrices.n)] for _ in strips]
        self._side = Variable(kernel.value(layout.side if self._blocks.is_doubled else 0))
        if self._blocks.is_doubled:
            kernel.barrier()
        self.keep(upcoming)

    def fetch(self, first_key: Any) -> tuple[Fetched, Fetched]:
        self._layout.k.aim(self._kernel, self.block.batch, first_key)
        return self._layout.k.fetch(0), self._layout.v.fetch(first_key)

    def keep(self, fetched: tuple[Fetched, Fetched]) -> None:
        if self._blocks.is_doubled:
            self._side.set(self._layout.side - self._side.get())
        else:
            self._kernel.barrier()
        self._layout.k.keep(fetched[0], self._shared, self._side.get())
        self._layout.v.keep(fetched[1], self._shared, self._side.get() + self._layout.v_start)
        self._kernel.barrier()

    def across(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Over the threads that share a row."""
        for bit in self._sharer_bits:
            value = combine(value, value.shuffle_xor(1 << bit))
        return value

    def weight(self, shifted_score: Value) -> Value:
        return real.exp(shifted_score) * (LARGEST_SPLIT_WEIGHT if self._blocks.arithmetic == "split" else 1)

    def masked(self, scores: Scores, first_key: Value) -> Scores:
        """Most blocks hide no key, and skip this."""
        held = [list(map(Variable, row)) for row in scores]
        with self._kernel.when(self.block.may_mask(first_key, self._blocks.keys)):
            keys = [first_key + key for key in self._keys]
            for row, own, variables in zip(self.rows, scores, held):
                for variable, score in zip(variables, self.block.masked(row, keys, own, self._run)):
                    variable.set(score)
        return [[variable.get() for variable in row] for row in held]

    def _left(self, tile: Tile, start: int, row: Value) -> Operand:
        depths = range(0, tile.depth, self._matrices.k)
        return [self._matrices.load(self._shared, tile, start, 0, row, depth) for depth in depths]

    def _right(self, tile: Tile, start: Value, column: int) -> Operand:
        depths = range(0, tile.depth, self._matrices.k)
        return [self._matrices.load(self._shared, tile, start, 1, column, depth) for depth in depths]

    def _score_matrices(self) -> list[tuple[Value, ...]]:
        """For each strip."""
        keys, side, by_column = self._layout.k, self._side.get(), []
        for column in range(0, keys.rows, self._matrices.n):
            right = self._right(keys, side, column)
            by_column.append([self._matrices.multiply_add(left, right, self._nothing) for left in self._queries])
        return list(zip(*by_column))

    def _add_products(self, weights: list[Operand], decayed: Callable[[int, Value], Value]) -> None:
        """`decayed` takes a strip's number, and one of its matrices of sums."""
        start = self._side.get() + self._layout.v_start
        for at, variables in enumerate(zip(*self._sums)):
            right = self._right(self._layout.v, start, at * self._matrices.n)
            for strip, (left, variable) in enumerate(zip(weights, variables)):
                variable.set(self._matrices.multiply_add(left, right, decayed(strip, variable.get())))

    def _spill(self, matrices: Sequence[Value]) -> None:
        start, pitch = self._layout.scores_start, self._layout.score_pitch
        for at, matrix in enumerate(matrices):
            self._shared.store_matrix(matrix, start + self._top * pitch + at * self._matrices.n // 4, pitch)
        self._kernel.barrier("SubgroupScope")

    def _chunk_at(self, column: Value) -> Value:
        return self._layout.scores_start + self._row * self._layout.score_pitch + column // 4

    def _mine(self) -> list[Value]:
        """This thread's columns of the row of matrices that was spilled."""
        chunks = (self._chunk_at(column) + half for column in self._columns for half in (0, 1))
        return [value for chunk in chunks for value in self._shared[chunk].bits_as(F32.times(4)).parts()]

    def _repairer(self, row: Value, peak: Value, total: Value) -> Callable[[int], None]:
        """What repairs this thread's share of the spilled sums, given the first one's column."""
        kernel, block, values = self._kernel, self.block, self._layout.v
        self._floors.publish(0)
        kernel.barrier()
        repairs = Repairs(kernel, block.key_count, 1)
        row_floor = ((total > 0) & (block.first + row < block.count)).select(total * FLOOR_PER_NORM, -math.inf)

        def term(column: Value, lane: Value, key: Value) -> Value:
            value = element(kernel, values.source, block.batch, column + lane, key)
            return self.weight(self._plain_score(row, key) - peak) * value

        def repair(first_column: int) -> None:
            for half in kernel.loop(0, 2 * len(self._columns), unroll=False):
                at = self._columns[0] + half // 2 * (8 * self._sharers) + half % 2 * 4
                chunk, column = self._chunk_at(at), first_column + at
                with kernel.when(column < values.rows):
                    floors = [row_floor + self._floors[column + lane] for lane in range(4)]
                    repairs.repair(self._shared, chunk, floors, functools.partial(term, column))

        return repair

    def _plain_score(self, row: Value, key: Value) -> Value:
        kernel, q, k, batch = self._kernel, self._layout.q.source, self._layout.k.source, self.block.batch
        total = Variable(kernel.constant(0, F32))
        for depth in kernel.loop(0, q.depth):
            a, b = element(kernel, q, batch, self.block.first + row, depth), element(kernel, k, batch, key, depth)
            total.set(total.get() + a * b)
        return self.block.masked(row, [key], [total.get() * self._scale])[0]

    def _store(self, epilogue: Epilogue, strip: int, peak: Value, total: Value, zero_nan: bool) -> None:
        kernel, rank, row, sums = self._kernel, self._rank, self._row + strip * self._strip, self._sums[strip]
        lanes, together, query = epilogue.lanes(-1), self._blocks.keys // self._matrices.n, self.block.first + row
        scale = total.equals(0).select(0, 1 / total) if zero_nan else 1 / total
        repair = self._repairer(row, peak, total) if self._blocks.arithmetic == "split" else None
        for first in range(0, len(sums), together):
            self._spill([variable.get() for variable in sums[first : first + together]])
            if repair:
                repair(first * self._matrices.n)
            values = self._mine()
            for at in range(0, len(values), lanes):
                column = self._columns[at // 8] + (first * self._matrices.n + at % 8)
                with kernel.when((query < self.block.count) & (column < kernel.size(epilogue.out.shape[-1]))):
                    positions = [(range(rank), self.block.batch), ((rank,), query), ((rank + 1,), column)]
                    finish = epilogue.begin(kernel, positions, lanes)
                    finish([value * scale for value in values[at : at + lanes]], check_root=True)
            kernel.barrier("SubgroupScope")


class ScoresInSharedMemory(Workgroup):
    """Where nobody knows which elements of a matrix a thread holds, scores go the way of the results."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rows, self._keys, self._run = [self._row], [first + at for first in self._columns for at in range(8)], 4
        self._sharer_bits = range(self._sharers.bit_length() - 1)

    def scores(self) -> Scores:
        self._spill(*self._score_matrices())
        return [self._mine()]

    def add_values(self, decays: Sequence[Value], weights: Scores) -> None:
        shared, layout = self._shared, self._layout
        shared[layout.factors_start + self._row // 4, self._row % 4] = decays[0].bits_as(U32)
        for at, column in enumerate(self._columns):
            chunk = layout.weights_start + layout.weights.chunk_at(self._row, column)
            for plane, words in enumerate(to_planes(weights[0][8 * at : 8 * at + 8], self._blocks.arithmetic)):
                shared[chunk + plane * layout.weights.plane] = self._kernel.vector(words)
        self._kernel.barrier("SubgroupScope")
        # With a pitch of 0, every column of the matrix is the rows' factors.
        factors = shared.load_matrix(self._matrices.sum_type, layout.factors_start + self._top // 4, 0, by_columns=True)
        self._add_products(
            [self._left(layout.weights, layout.weights_start, self._top)], lambda _, sums: sums * factors
        )

    def finish(self, epilogue: Epilogue, peaks: list[Value], totals: list[Value], zero_nan: bool) -> None:
        self._store(epilogue, 0, peaks[0], totals[0], zero_nan)


class ScoresInRegisters(Workgroup):
    """Where a thread holds the same places of sums as of a left operand, its scores become weights where they are."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        fragments, lane = self._kernel.limits.fragments, self._kernel.thread % self._kernel.limits.subgroup_size
        assert fragments
        self._places, self._left_places = fragments.sums.by_element, fragments.left.by_element
        self._downs, self._acrosses = fragments.sums.offsets(0), fragments.sums.offsets(1)
        top, left = self._top + fragments.sums.corner(lane, 0), self._kernel.value(fragments.sums.corner(lane, 1))
        self.rows = [top + (strip + at) for strip in range(0, self._blocks.queries, self._strip) for at in self._downs]
        self._keys = [
            left + (first + at) for first in range(0, self._blocks.keys, self._matrices.n) for at in self._acrosses
        ]
        self._run, self._sharer_bits = 2 if 1 in self._acrosses else 1, fragments.depth_bits

    def scores(self) -> Scores:
        return [
            [element_of(matrix, self._places.index((down, across))) for matrix in matrices for across in self._acrosses]
            for matrices in self._score_matrices()
            for down in self._downs
        ]

    def add_values(self, decays: Sequence[Value], weights: Scores) -> None:
        def row_of(strip: int, down: int) -> int:
            return strip * len(self._downs) + self._downs.index(down)

        def as_operand(strip: int, first: int) -> list[Value]:
            own = [weights[row_of(strip, down)][first + self._acrosses.index(at)] for down, at in self._left_places]
            planes = to_planes(own, self._blocks.arithmetic)
            if self._matrices.is_split:  # the low parts make up for the rounding, so it must really happen
                planes[0] = [word.opaque() for word in planes[0]]
            halves = ([half for word in words for half in word.bits_as(F16.times(2)).parts()] for words in planes)
            return [made_of(self._kernel, self._matrices.left_type, each) for each in halves]

        def decayed(strip: int, sums: Value) -> Value:
            own = [element_of(sums, at) * decays[row_of(strip, down)] for at, (down, _) in enumerate(self._places)]
            return made_of(self._kernel, sums.type, own)

        firsts = range(0, len(self._keys), len(self._acrosses))
        self._add_products([[as_operand(strip, at) for at in firsts] for strip in range(len(self._sums))], decayed)

    def finish(self, epilogue: Epilogue, peaks: list[Value], totals: list[Value], zero_nan: bool) -> None:
        start = self._layout.factors_start
        for row, peak, total in zip(self.rows, peaks, totals):
            self._shared[start + row] = self._kernel.vector([peak, total] * 2).bits_as(U32.times(4))
        self._kernel.barrier("SubgroupScope")
        for strip in range(len(self._sums)):
            peak, total, *_ = self._shared[start + self._row + strip * self._strip].bits_as(F32.times(4)).parts()
            self._store(epilogue, strip, peak, total, zero_nan)
