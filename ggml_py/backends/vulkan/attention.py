"""Flash attention on cooperative matrices: the scores of one block of keys at a time, never written to memory."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ggml_py.backends.vulkan import transcendental as real
from ggml_py.backends.vulkan.arithmetic import Arithmetic
from ggml_py.backends.vulkan.epilogue import Epilogue
from ggml_py.backends.vulkan.kernel import Kernel, Limits
from ggml_py.backends.vulkan.masks import Mask, QueryBlock
from ggml_py.backends.vulkan.repair import FLOOR_PER_NORM, Floors, Repairs
from ggml_py.backends.vulkan.spirv import Shared, Variable
from ggml_py.backends.vulkan.tiled_matmul import Matrices
from ggml_py.backends.vulkan.tiles import Fetched, Matrix, Tile, element, to_planes
from ggml_py.backends.vulkan.values import F32, U32, Value
from ggml_py.compiler.checks import Fault
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import product

LARGEST_HEAD = 128  # its queries and sums live in registers
_GRIDS = (4, 4), (4, 2), (2, 2), (2, 1), (8, 2), (16, 2), (16, 1), (8, 1), (4, 1)  # matrices of scores, down and across
_LARGEST_SPLIT_WEIGHT = 2.0**14  # rather than 1, so that small weights stay in float16's range


class AttentionTiling(NamedTuple):
    """A workgroup takes `queries` rows, one matrix's worth for each subgroup, and walks the keys `keys` at a time."""

    arithmetic: Arithmetic
    queries: int
    keys: int
    parts: int  # of the values' head, each for a workgroup of its own
    heads: tuple[int, int]  # the sizes of a key, and of such a part
    subgroups: int

    def registers(self, subgroup_size: int) -> int:
        """The queries, the sums, the scores, the next keys and values on their way, and some for addresses."""
        head, columns = self.heads
        held = (head if self.arithmetic == "split" else head // 2) + columns + 2 * self.keys
        others = 80 if self.arithmetic == "split" else 60  # with those of the repair
        return (self.queries * held + self.keys * (head + columns)) // (self.subgroups * subgroup_size) + others


class _Layout:
    """Shared memory, in 16-byte chunks. The queries pass through it first, on their way into registers."""

    def __init__(self, blocks: AttentionTiling, q: Any = None, k: Any = None, v: Any = None) -> None:
        arithmetic, queries, keys, *_ = blocks
        head, value_head = (size + -size % 16 for size in blocks.heads)
        self.q, self.k = Tile(q, queries, head, arithmetic), Tile(k, keys, head, arithmetic)
        self.v, self.weights = Tile(v, value_head, keys, arithmetic), Tile(None, queries, keys, arithmetic)
        self.score_pitch = keys // 4 + 1
        self.v_start = self.k.chunks
        self.weights_start = self.v_start + self.v.chunks
        self.scores_start = self.weights_start + self.weights.chunks
        self.factors_start = self.scores_start + queries * self.score_pitch
        self.chunks = max(self.factors_start + queries // 4, self.q.chunks)


def matrix_tilings(arithmetic: Arithmetic, limits: Limits, head: int, value_head: int) -> list[AttentionTiling]:
    """The best first. There are none if heads of this size do not fit."""
    assert limits.matrix
    (m, n, _), fewest_parts = limits.matrix, 2 if value_head > LARGEST_HEAD and value_head % 2 == 0 else 1
    grids = [(2, 2)] if limits.is_software else _GRIDS
    tilings = []
    for parts in (each for each in (fewest_parts, 2 * fewest_parts, 4 * fewest_parts) if value_head % each == 0):
        for down, across in grids:
            blocks = AttentionTiling(arithmetic, down * m, across * n, parts, (head, value_head // parts), down)
            # Operands that are not contiguous in depth are padded along the other side.
            chunks = _Layout(blocks).chunks + 2 * max(*blocks.heads, blocks.keys)
            chunks += blocks.heads[1] // 4 + 4 if arithmetic == "split" else 0  # the values' floors
            has_room = 16 * chunks <= limits.shared_bytes and down * limits.subgroup_size <= 512
            if has_room and blocks.keys * m >= 8 * limits.subgroup_size:
                tilings.append(blocks)
        if not tilings:
            break
    return tilings


def attend(
    kernel: Kernel,
    epilogue: Epilogue,
    blocks: AttentionTiling,
    q: View,
    k: View,
    v: View,
    mask: Mask,
    scale: float,
    zero_nan: bool,
) -> None:
    """The operands have the result's batch axes."""
    group = _Workgroup(kernel, blocks, q, k, v, mask, scale)
    with kernel.when(group.batch < kernel.size(product(q.shape[:-2]))):
        first_block, stop = group.block.keys_seen(blocks.keys)
        last_block = (stop - 1).at_least(0) // blocks.keys * blocks.keys
        queries = group.start(first_block.at_most(last_block))
        sums = [Variable(group.nothing) for _ in range(0, group.layout.v.rows, group.matrices.n)]
        peak, total, lowest = (Variable(kernel.constant(start, F32)) for start in (-math.inf, 0, 0))
        for first_key in kernel.loop(first_block, stop, blocks.keys, unroll=False):
            upcoming = group.fetch((first_key + blocks.keys).at_most(last_block))
            scores = group.scores(queries)
            lowest.set(functools.reduce(Value.at_most, scores, lowest.get()))
            scores = group.masked([score * scale for score in scores], first_key)
            highest = functools.reduce(Value.at_least, scores, peak.get()).across(group.sharers, Value.at_least)
            shift = highest.equals(-math.inf).select(0, highest)
            weights, factor = [group.weight(score - shift) for score in scores], real.exp(peak.get() - shift)
            peak.set(highest)
            total.set(sum(weights, total.get() * factor))
            group.add_values(sums, factor, weights)
            group.keep(upcoming)

        kernel.fail(~real.is_finite(lowest.get()), Fault.RANGE)
        whole = total.get().across(group.sharers, Value.__add__)
        factor = whole.equals(0).select(0, 1 / whole) if zero_nan else 1 / whole
        group.store(epilogue, sums, factor, group.repairer(peak.get(), whole) if blocks.arithmetic == "split" else None)


class _Workgroup:
    """Nobody knows which elements of a matrix a thread holds, so scores reach their threads through shared memory.
    There a few threads share each row, eight columns at a time."""

    def __init__(
        self, kernel: Kernel, blocks: AttentionTiling, q: View, k: View, v: View, mask: Mask, scale: float
    ) -> None:
        self._kernel, self._blocks, self._rank, self._scale = kernel, blocks, q.ndim - 2, scale
        sources = (Matrix(view, self._rank) for view in (q, k, v.swap_last_axes()))
        self.layout = _Layout(blocks, *sources)
        self.matrices, subgroup_size = Matrices(kernel.limits, blocks.arithmetic), kernel.limits.subgroup_size
        self.nothing = kernel.constant(0, self.matrices.sum_type)
        kernel.threads = blocks.queries // self.matrices.m * subgroup_size
        self._shared = Shared(kernel, U32.times(4), self.layout.chunks)
        self.block = QueryBlock(kernel, kernel.group, blocks.queries, q, k, mask)
        self.batch, self._first_query, self._query_count = self.block.batch, self.block.first, self.block.count
        self.sharers = subgroup_size // self.matrices.m
        self._top = kernel.thread // subgroup_size * self.matrices.m  # the subgroup's first row
        self._row = kernel.thread // self.sharers
        self._columns = [kernel.thread % self.sharers * 8 + at for at in range(0, blocks.keys, 8 * self.sharers)]

    def start(self, first_key: Value) -> list[list[Value]]:
        """Bring in the first keys and values, and give the subgroup's queries."""
        q = self.layout.q
        q.aim(self._kernel, self.batch, self._first_query)
        self.layout.v.aim(self._kernel, self.batch, 0)
        if self._blocks.arithmetic == "split":
            self._floors = Floors(self._kernel, self.layout.v)
        fetched, upcoming = q.fetch(0), self.fetch(first_key)
        q.keep(fetched, self._shared, 0)
        self._kernel.barrier()
        queries = self._left(q, 0)
        self.keep(upcoming)
        return queries

    def fetch(self, first_key: Any) -> tuple[Fetched, Fetched]:
        self.layout.k.aim(self._kernel, self.batch, first_key)
        return self.layout.k.fetch(0), self.layout.v.fetch(first_key)

    def keep(self, fetched: tuple[Fetched, Fetched]) -> None:
        self._kernel.barrier()
        self.layout.k.keep(fetched[0], self._shared, 0)
        self.layout.v.keep(fetched[1], self._shared, self.layout.v_start)
        self._kernel.barrier()

    def _left(self, tile: Tile, start: int) -> list[list[Value]]:
        depths = range(0, tile.depth, self.matrices.k)
        return [self.matrices.load(self._shared, tile, start, 0, self._top, depth) for depth in depths]

    def _times(self, lefts: list[list[Value]], tile: Tile, start: int, column: int, onto: Value) -> Value:
        matrices, depths = self.matrices, range(0, tile.depth, self.matrices.k)
        rights = [matrices.load(self._shared, tile, start, 1, column * matrices.n, depth) for depth in depths]
        return matrices.multiply_add(lefts, rights, onto)

    def _spill(self, matrices: list[Value]) -> None:
        start, pitch = self.layout.scores_start, self.layout.score_pitch
        for at, matrix in enumerate(matrices):
            self._shared.store_matrix(matrix, start + self._top * pitch + at * self.matrices.n // 4, pitch)
        self._kernel.barrier("SubgroupScope")

    def _chunk_at(self, column: Value) -> Value:
        return self.layout.scores_start + self._row * self.layout.score_pitch + column // 4

    def _mine(self) -> list[Value]:
        """This thread's columns of the row of matrices that was spilled."""
        chunks = (self._chunk_at(column) + half for column in self._columns for half in (0, 1))
        return [value for chunk in chunks for value in self._shared[chunk].bits_as(F32.times(4)).parts()]

    def scores(self, queries: list[list[Value]]) -> list[Value]:
        columns = range(self._blocks.keys // self.matrices.n)
        self._spill([self._times(queries, self.layout.k, 0, column, self.nothing) for column in columns])
        return self._mine()

    def weight(self, shifted_score: Value) -> Value:
        return real.exp(shifted_score) * (_LARGEST_SPLIT_WEIGHT if self._blocks.arithmetic == "split" else 1)

    def masked(self, scores: list[Value], first_key: Value) -> list[Value]:
        keys = [first_key + column + at for column in self._columns for at in range(8)]
        return self.block.masked(self._row, keys, scores, 4)

    def add_values(self, sums: list[Variable], factor: Value, weights: list[Value]) -> None:
        """sums = sums · factor + weights @ values."""
        shared, layout = self._shared, self.layout
        shared[layout.factors_start + self._row // 4, self._row % 4] = factor.bits_as(U32)
        for at, column in enumerate(self._columns):
            chunk = layout.weights_start + layout.weights.chunk_at(self._row, column)
            for plane, words in enumerate(to_planes(weights[8 * at : 8 * at + 8], self._blocks.arithmetic)):
                shared[chunk + plane * layout.weights.plane] = self._kernel.vector(words)
        self._kernel.barrier("SubgroupScope")
        # With a pitch of 0, every column of the matrix is the rows' factors.
        factors = shared.load_matrix(self.matrices.sum_type, layout.factors_start + self._top // 4, 0, by_columns=True)
        lefts = self._left(layout.weights, layout.weights_start)
        for at, variable in enumerate(sums):
            variable.set(self._times(lefts, layout.v, layout.v_start, at, variable.get() * factors))

    def repairer(self, peak: Value, total: Value) -> Callable[[int], None]:
        """What repairs this thread's share of the spilled sums, given the first one's column."""
        kernel, query = self._kernel, self._first_query + self._row
        self._floors.publish(0)
        kernel.barrier()
        repairs = Repairs(kernel, self.block.key_count, 1)
        row_floor = ((total > 0) & (query < self._query_count)).select(total * FLOOR_PER_NORM, -math.inf)

        def term(column: Value, lane: Value, key: Value) -> Value:
            value = element(kernel, self.layout.v.source, self.batch, column + lane, key)
            return self.weight(self._plain_score(query, key) - peak) * value

        def repair(first_column: int) -> None:
            for half in kernel.loop(0, 2 * len(self._columns), unroll=False):
                at = self._columns[0] + half // 2 * (8 * self.sharers) + half % 2 * 4
                chunk, column = self._chunk_at(at), first_column + at
                with kernel.when(column < self.layout.v.rows):
                    floors = [row_floor + self._floors[column + lane] for lane in range(4)]
                    repairs.repair(self._shared, chunk, floors, functools.partial(term, column))

        return repair

    def _plain_score(self, query: Value, key: Value) -> Value:
        kernel, q, k = self._kernel, self.layout.q.source, self.layout.k.source
        total = Variable(kernel.constant(0, F32))
        for depth in kernel.loop(0, q.depth):
            a, b = element(kernel, q, self.batch, query, depth), element(kernel, k, self.batch, key, depth)
            total.set(total.get() + a * b)
        return self.block.masked(self._row, [key], [total.get() * self._scale])[0]

    def store(
        self, epilogue: Epilogue, sums: list[Variable], scale: Value, repair: Callable[[int], None] | None
    ) -> None:
        kernel, rank, query = self._kernel, self._rank, self._first_query + self._row
        lanes, together = epilogue.lanes(-1), self._blocks.keys // self.matrices.n
        for first in range(0, len(sums), together):
            self._spill([variable.get() for variable in sums[first : first + together]])
            if repair:
                repair(first * self.matrices.n)
            values = self._mine()
            for at in range(0, len(values), lanes):
                column = self._columns[at // 8] + (first * self.matrices.n + at % 8)
                with kernel.when((query < self._query_count) & (column < kernel.size(epilogue.out.shape[-1]))):
                    positions = [(range(rank), self.batch), ((rank,), query), ((rank + 1,), column)]
                    finish = epilogue.begin(kernel, positions, lanes)
                    finish([value * scale for value in values[at : at + lanes]], check_root=True)
            kernel.barrier("SubgroupScope")
