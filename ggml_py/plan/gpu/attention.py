"""Flash attention on cooperative matrices: the scores of one block of keys at a time, never written to memory."""

import functools
import math
from typing import Any, NamedTuple

from ggml_py.plan.gpu import transcendental as real
from ggml_py.plan.gpu.formula import Formula
from ggml_py.plan.gpu.kernel import Fault, Kernel, Limits, is_aligned
from ggml_py.plan.gpu.products import Matrices
from ggml_py.plan.gpu.spirv import F32, U32, Shared, Value, Variable
from ggml_py.plan.gpu.tiles import Matrix, Tile, to_planes
from ggml_py.plan.target import Arithmetic
from ggml_py.plan.views import View
from ggml_py.trace.sizes import ceil_div, divides, product

_FLOAT4 = F32.times(4)


class Blocks(NamedTuple):
    """A workgroup takes `queries` rows, one matrix's worth for each subgroup, and walks the keys `keys` at a time."""

    arithmetic: Arithmetic
    queries: int
    keys: int


class _Layout:
    """Shared memory, in 16-byte chunks. The queries pass through it first, on their way into registers."""

    def __init__(self, blocks: Blocks, q: Any, k: Any, v: Any, head: int, value_head: int) -> None:
        arithmetic, queries, keys = blocks
        head, value_head = (size + -size % 16 for size in (head, value_head))
        self.q, self.k = Tile(q, queries, head, arithmetic), Tile(k, keys, head, arithmetic)
        self.v, self.weights = Tile(v, value_head, keys, arithmetic), Tile(None, queries, keys, arithmetic)
        self.score_pitch = keys // 4 + 1
        self.v_start = self.k.chunks
        self.weights_start = self.v_start + self.v.chunks
        self.scores_start = self.weights_start + self.weights.chunks
        self.factors_start = self.scores_start + queries * self.score_pitch
        self.chunks = max(self.factors_start + queries // 4, self.q.chunks)


def choose_blocks(arithmetic: Arithmetic, limits: Limits, head: int, value_head: int) -> Blocks | None:
    """None if heads of this size do not fit."""
    assert limits.matrix
    options = ((4, 64), (4, 32), (2, 32), (2, 16)) if not limits.is_software else ((2, 16),)
    for subgroups, keys in options:
        blocks = Blocks(arithmetic, subgroups * limits.matrix[0], keys)
        chunks = _Layout(blocks, None, None, None, head, value_head).chunks + 2 * max(head, value_head, keys)
        if 16 * chunks <= limits.shared_bytes and keys * limits.matrix[0] >= 8 * limits.subgroup_size:
            return blocks
    return None


def attend(
    kernel: Kernel,
    formula: Formula,
    blocks: Blocks,
    q: View,
    k: View,
    v: View,
    mask: View | None,
    scale: float,
    zero_nan: bool,
) -> None:
    """The operands have the result's batch axes."""
    rank, matrices, lanes = q.ndim - 2, Matrices(kernel.limits, blocks.arithmetic), kernel.limits.subgroup_size
    sources = Matrix(q, rank), Matrix(k, rank), Matrix(v.swap_last_axes(), rank)
    layout = _Layout(blocks, *sources, int(q.shape[-1]), int(v.shape[-1]))
    kernel.threads = blocks.queries // matrices.m * lanes
    shared = Shared(kernel, U32.times(4), layout.chunks)
    query_count, key_count = kernel.size(q.shape[-2]), kernel.size(k.shape[-2])
    down = ceil_div(query_count, blocks.queries)
    first_query, batch = kernel.group % down * blocks.queries, kernel.group // down
    top = kernel.thread // lanes * matrices.m  # the subgroup's first row
    sharers = lanes // matrices.m  # threads that share a row, eight columns at a time
    row = kernel.thread // sharers
    columns = [kernel.thread % sharers * 8 + at for at in range(0, blocks.keys, 8 * sharers)]

    def through_shared(sums: list[Value]) -> list[list[Value]]:
        """This thread's columns of a row of matrices."""
        for at, matrix in enumerate(sums):
            shared.store_matrix(
                matrix, layout.scores_start + top * layout.score_pitch + at * matrices.n // 4, layout.score_pitch
            )
        kernel.barrier("SubgroupScope")
        first = layout.scores_start + row * layout.score_pitch
        return [
            [value for half in (0, 1) for value in shared[first + column // 4 + half].bits_as(_FLOAT4).parts()]
            for column in columns
        ]

    def fetch(first_key: Any) -> list[Any]:
        layout.k.aim(kernel, batch, first_key)
        return [layout.k.fetch(0), layout.v.fetch(first_key)]

    def keep(fetched: list[Any]) -> None:
        kernel.barrier()
        layout.k.keep(fetched[0], shared, 0)
        layout.v.keep(fetched[1], shared, layout.v_start)
        kernel.barrier()

    def masked(scores: list[Value], key: Value) -> list[Value]:
        scores = [score * scale for score in scores]
        if mask:
            first = kernel.offset(mask, range(rank), batch) + kernel.dot(
                [(first_query + row).at_most(query_count - 1)], mask.strides[-2:]
            )
            width = 4 if is_aligned(mask, -1, 4) else 1
            places = (
                first + kernel.dot([(key + at).at_most(key_count - width)], mask.strides[-1:])
                for at in range(0, 8, width)
            )
            scores = [
                score + bias
                for score, bias in zip(scores, [each for at in places for each in kernel.read(mask, at, -1, width)])
            ]
        if divides(blocks.keys, k.shape[-2]):
            return scores
        return [(key < key_count - at).select(score, -math.inf) for at, score in enumerate(scores)]

    with kernel.when(batch < kernel.size(product(q.shape[:rank]))):
        layout.q.aim(kernel, batch, first_query)
        layout.v.aim(kernel, batch, 0)
        fetched_queries, upcoming = layout.q.fetch(0), fetch(0)
        layout.q.keep(fetched_queries, shared, 0)
        kernel.barrier()
        queries = {
            depth: matrices.load(shared, layout.q, 0, 0, top, depth) for depth in range(0, layout.q.depth, matrices.k)
        }
        keep(upcoming)
        nothing = kernel.constant(0, matrices.sum_type)
        sums = {column: Variable(nothing) for column in range(0, layout.v.rows, matrices.n)}
        peak, total, lowest = (Variable(kernel.constant(start, F32)) for start in (-math.inf, 0, 0))
        for first_key in kernel.loop(0, key_count, blocks.keys, unroll=False):
            upcoming = fetch((first_key + blocks.keys).at_most((key_count - 1) // blocks.keys * blocks.keys))
            products = [[nothing] * matrices.parts] * (blocks.keys // matrices.n)
            for depth, left in queries.items():
                products = [
                    matrices.multiply_add(left, matrices.load(shared, layout.k, 0, 1, at * matrices.n, depth), each)
                    for at, each in enumerate(products)
                ]
            raw = through_shared(list(map(matrices.whole, products)))
            lowest.set(functools.reduce(Value.at_most, (score for each in raw for score in each), lowest.get()))
            scores = [masked(each, first_key + column) for each, column in zip(raw, columns)]
            highest = functools.reduce(Value.at_least, (score for each in scores for score in each), peak.get())
            highest = highest.across(sharers, Value.at_least)
            shift = highest.equals(-math.inf).select(0, highest)
            weights = [[real.exp(score - shift) for score in each] for each in scores]
            factor = real.exp(peak.get() - shift)
            peak.set(highest)
            total.set(sum((weight for each in weights for weight in each), total.get() * factor))
            shared[layout.factors_start + row // 4, row % 4] = factor.bits_as(U32)
            for column, each in zip(columns, weights):
                for plane, words in enumerate(to_planes(each, blocks.arithmetic)):
                    shared[
                        layout.weights_start + plane * layout.weights.plane + layout.weights.chunk_at(row, column)
                    ] = kernel.vector(words)
            kernel.barrier("SubgroupScope")
            factors = shared.load_matrix(matrices.sum_type, layout.factors_start + top // 4, 0, by_columns=True)
            lefts = {
                depth: matrices.load(shared, layout.weights, layout.weights_start, 0, top, depth)
                for depth in range(0, blocks.keys, matrices.k)
            }
            for first_column, variable in sums.items():
                result = [variable.get() * factors, nothing][: matrices.parts]
                for depth, left in lefts.items():
                    result = matrices.multiply_add(
                        left, matrices.load(shared, layout.v, layout.v_start, 1, first_column, depth), result
                    )
                variable.set(matrices.whole(result))
            keep(upcoming)

        for tile in (layout.q, layout.k, layout.v):
            tile.check_range()
        kernel.fail(~real.is_finite(lowest.get()), Fault.RANGE)
        whole = total.get().across(sharers, Value.__add__)
        inverse = whole.equals(0).select(0, 1 / whole) if zero_nan else 1 / whole
        width = formula.lanes(-1)
        for start in range(0, layout.v.rows, blocks.keys):
            results = through_shared(
                [each.get() for column, each in sums.items() if start <= column < start + blocks.keys]
            )
            for column, each in zip(columns, results):
                for at in range(0, 8, width):
                    with kernel.when((first_query + row < query_count) & (start + column + at < v.shape[-1])):
                        positions = [
                            (range(rank), batch),
                            ((rank,), first_query + row),
                            ((rank + 1,), start + column + at),
                        ]
                        formula.begin(kernel, positions, width)(
                            [value * inverse for value in each[at : at + width]], check_root=True
                        )
            kernel.barrier("SubgroupScope")
