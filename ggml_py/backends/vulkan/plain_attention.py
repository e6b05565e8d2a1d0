"""Flash attention in float32, for a GPU without matrix units. It takes heads of any size."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ggml_py.backends.vulkan import transcendental as real
from ggml_py.backends.vulkan.epilogue import Epilogue
from ggml_py.backends.vulkan.kernel import Kernel, Limits
from ggml_py.backends.vulkan.masks import Causal, FlashMask, QueryBlock
from ggml_py.backends.vulkan.spirv import Shared, Variable
from ggml_py.backends.vulkan.thin_attention import Softmax, normalized, shift_for
from ggml_py.backends.vulkan.tiled_matmul import Exit, PlainSums, Tiling
from ggml_py.backends.vulkan.tiles import Matrix, Tile
from ggml_py.backends.vulkan.values import F32, U32, Value
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import ceil_div, product

_DOWN, _ACROSS = 16, 8  # threads: those of a row lie in one subgroup
_KEYS = _DEPTH = 32


class PlainTiling(NamedTuple):
    """A workgroup makes `columns` of the results of so many `queries`. Each that shares those works out the scores."""

    queries: int
    columns: int
    parts: int

    def registers(self, subgroup_size: int) -> int:
        rows, columns = self.queries // _DOWN, self.columns // _ACROSS
        return rows * (columns + _KEYS // _ACROSS + 8) + 4 * columns + 58


def plain_tilings(limits: Limits, value_head: int) -> list[PlainTiling]:
    """The best first."""
    tilings = []
    for most in (32,) if limits.is_software else (128, 64, 32):
        parts = ceil_div(value_head, most)
        columns = ceil_div(value_head, parts * _ACROSS) * _ACROSS
        tilings += [PlainTiling(queries, columns, parts) for queries in ((16,) if limits.is_software else (64, 32, 16))]
    fitting = (each for each in tilings if (each.queries + max(each.columns, _KEYS)) * 144 <= limits.shared_bytes)
    return sorted(dict.fromkeys(fitting), key=lambda each: (each.queries == _DOWN, each.parts))


def attend_plainly(
    kernel: Kernel,
    epilogue: Epilogue,
    tiling: PlainTiling,
    q: View,
    k: View,
    v: View,
    mask: FlashMask,
    scale: float,
    zero_nan: bool,
) -> None:
    """The operands have the result's batch axes."""
    rank, grid = q.ndim - 2, (_DOWN, min(_ACROSS, kernel.limits.subgroup_size))
    depth = min(_DEPTH, ceil_div(int(q.shape[-1]), 4) * 4)
    scoring = Tiling("plain", tiling.queries, _KEYS, depth, grid)
    weighing = Tiling("plain", tiling.queries, tiling.columns, _KEYS, grid)
    queries, keys = Tile(Matrix(q, rank), tiling.queries, depth, "plain"), Tile(Matrix(k, rank), _KEYS, depth, "plain")
    weights = Tile(None, tiling.queries, _KEYS, "plain")
    values = Tile(Matrix(v.swap_last_axes(), rank), tiling.columns, _KEYS, "plain")
    # The two products use the shared memory in turn.
    chunks = max(queries.chunks + keys.chunks, weights.chunks + values.chunks)
    sums, shared = PlainSums(kernel, weighing, F32), Shared(kernel, U32.times(4), chunks)
    block = QueryBlock(kernel, kernel.group // tiling.parts, tiling.queries, q, k, mask)
    first_column = kernel.group % tiling.parts * tiling.columns

    def scores_from(first_key: Value) -> PlainSums:
        scores = PlainSums(kernel, scoring, F32)
        keys.aim(kernel, block.batch, first_key)
        for start in kernel.loop(0, int(q.shape[-1]), depth, unroll=False):
            fetched = queries.fetch(start), keys.fetch(start)
            kernel.barrier()
            queries.keep(fetched[0], shared, 0)
            keys.keep(fetched[1], shared, queries.chunks)
            kernel.barrier()
            scores.add(shared, (queries, keys), (0, queries.chunks))
        return scores

    with kernel.when(block.batch < kernel.size(product(q.shape[:-2]))):
        first, stop = block.keys_seen(_KEYS)
        queries.aim(kernel, block.batch, block.first)
        values.aim(kernel, block.batch, first_column)
        rows = [_Row(kernel, sums.row + at * _DOWN, own, grid[1]) for at, own in enumerate(sums.variables)]
        for first_key in kernel.loop(first, stop, _KEYS, unroll=False):
            scores = scores_from(first_key)
            columns = [scores.column + at for at in range(0, _KEYS, grid[1])]
            kernel.barrier()
            for row, own in zip(rows, scores.variables):
                masked = block.masked(row.number, [first_key + at for at in columns], [x.get() * scale for x in own])
                for column, weight in zip(columns, row.weigh(masked)):
                    shared[weights.chunk_at(row.number, column), column % 4] = weight.bits_as(U32)
            values.keep(values.fetch(first_key, stop), shared, weights.chunks)  # later ones may hold anything
            kernel.barrier()
            sums.add(shared, (weights, values), (0, weights.chunks))
        kernel.barrier()
        for row in rows:
            row.finish(isinstance(mask, Causal), zero_nan)

        def begin(row: Value, column: Value) -> Callable[[list[Value]], None]:
            query, column, width = block.first + row, first_column + column, kernel.size(epilogue.out.shape[-1])
            inner = query.at_most(block.count - 1), column.at_most(width - lanes)
            finish = epilogue.begin(
                kernel, list(zip((range(rank), (rank,), (rank + 1,)), (block.batch, *inner))), lanes
            )

            def finish_if_inside(words: list[Value]) -> None:
                with kernel.when((query < block.count) & (column < width)):
                    finish([word.bits_as(F32) for word in words], check_root=True)

            return finish_if_inside

        lanes = epilogue.lanes(-1)
        Exit(weighing, sums.strips, chunks).drain(kernel, shared, sums, None, lanes, begin)


class _Row:
    """A thread's share of one query's running softmax."""

    def __init__(self, kernel: Kernel, number: Value, sums: list[Variable], sharers: int) -> None:
        self.number, self._sums, self._sharers = number, sums, sharers
        self._peak, self._total = (Variable(kernel.constant(start, F32)) for start in (-math.inf, 0))

    def weigh(self, scores: list[Value]) -> list[Value]:
        """Their weights. The sums so far are brought to the same scale."""
        peak = functools.reduce(Value.at_least, scores, self._peak.get()).across(self._sharers, Value.at_least)
        shift = shift_for(peak)
        weights, factor = [real.exp(score - shift) for score in scores], real.exp(self._peak.get() - shift)
        self._peak.set(peak)
        self._total.set(sum(weights, self._total.get() * factor))
        for variable in self._sums:
            variable.set(variable.get() * factor)
        return weights

    def finish(self, is_causal: bool, zero_nan: bool) -> None:
        total = self._total.get().across(self._sharers, Value.__add__)
        softmax = Softmax(self._peak.get(), total, [variable.get() for variable in self._sums])
        for variable, value in zip(self._sums, normalized(softmax, is_causal, zero_nan)):
            variable.set(value)
