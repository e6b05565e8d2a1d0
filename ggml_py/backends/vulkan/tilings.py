"""Choosing how to compute a matmul, from its sizes and the device's properties."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ggml_py.backends.vulkan.arithmetic import ON_MATRICES, Arithmetic
from ggml_py.backends.vulkan.byte_tiles import line_chunks
from ggml_py.backends.vulkan.kernel import FEW_REGISTERS, Limits
from ggml_py.backends.vulkan.tiled_matmul import Tiling
from ggml_py.ir.sizes import Dim, Size, hint

MOST_THIN_ROWS = 4  # with no more, a matmul is a reduction for each result
SMALLEST_SPLIT_WORK = 1 << 21  # multiply-adds: smaller matmuls gain nothing from the matrix units


class _Costs(NamedTuple):
    """One core's picoseconds, fitted to an H100's timings of many matmuls in many tilings. Only their ratios matter."""

    multiply_add: float
    operand: float  # an element brought into shared memory
    step: float  # the wait for one tile, which workgroups on the same core spend together
    result: float
    start: float = 0  # of a workgroup, spent together too
    combining: float = 2.5e6  # the kernel that adds up the parts of a split depth
    combined_element: float = 160


_COSTS = {
    "half": _Costs(0.24, 30, 140e3, 210),
    "split": _Costs(1.9, 40, 2.3e5, 182, 1.7e6, 1.7e6, 196),
    "plain": _Costs(6, 50, 400e3, 270),
    "bytes": _Costs(2.5, 40, 400e3, 270),
}

# Rows, columns and depth of a tile; the grid of subgroups, or of threads; and how many share a core.
_SHAPES = {
    "half": [(128, 128, 64, (2, 2), 2), (128, 128, 64, (2, 4), 1), (128, 64, 64, (2, 2), 3), (128, 32, 32, (4, 1), 4),
             (128, 16, 32, (4, 1), 6), (64, 64, 64, (2, 2), 4), (64, 32, 64, (2, 2), 6), (32, 32, 64, (2, 2), 8)],
    "split": [(128, 160, 32, (4, 2), 1), (128, 128, 32, (2, 4), 1), (128, 96, 32, (4, 2), 1), (128, 64, 32, (2, 2), 2),
              (128, 32, 64, (4, 1), 2), (128, 16, 32, (4, 1), 2), (96, 128, 32, (2, 4), 1), (96, 96, 32, (2, 2), 2),
              (64, 96, 32, (2, 2), 2), (64, 64, 64, (2, 2), 2), (32, 64, 64, (2, 2), 2), (32, 32, 64, (2, 2), 2)],
    "plain": [(128, 128, 16, (16, 16), 1), (128, 64, 16, (16, 16), 2), (128, 32, 16, (16, 16), 3),
              (64, 64, 32, (16, 16), 3), (64, 16, 32, (16, 16), 4), (32, 32, 32, (16, 16), 6)],
    "bytes": [(128, 64, 64, (16, 16), 2), (64, 64, 64, (16, 16), 2), (32, 32, 64, (8, 8), 6)],
}  # fmt: skip
# With few registers, more threads share a tile.
_LEAN_SHAPES = {
    "half": [(128, 128, 32, (4, 4), 1), (128, 64, 32, (4, 4), 2), (128, 32, 32, (8, 2), 2), (64, 64, 32, (2, 4), 4),
             (64, 16, 32, (4, 1), 8), (32, 32, 32, (2, 2), 8)],
    "split": [(128, 64, 32, (4, 4), 1), (128, 64, 16, (4, 4), 2), (64, 64, 32, (4, 4), 2), (64, 32, 32, (4, 2), 4),
              (64, 16, 16, (4, 1), 8), (32, 32, 16, (2, 2), 8)],
    "plain": [(32, 16, 16, (16, 16), 8)],
    "bytes": [(64, 32, 64, (16, 16), 3), (32, 32, 64, (16, 16), 4)],
}  # fmt: skip


def arithmetic_for(wanted: Arithmetic, limits: Limits, work: Dim) -> Arithmetic:
    """The device's nearest to what is wanted."""
    if wanted == "half" and limits.matrix:
        return "half"
    return "split" if wanted != "plain" and limits.splits and work >= SMALLEST_SPLIT_WORK else "plain"


def ranked_tilings(arithmetic: Arithmetic, limits: Limits, *sizes: Dim) -> tuple[str, Sequence[Tiling]]:
    """For a batch, rows, columns and depth: a name for the problem, and its tilings, the cheapest first."""
    if limits.is_software and limits.matrix and arithmetic in ON_MATRICES:  # each matmul takes long to compile
        return arithmetic, [Tiling(arithmetic, 2 * limits.matrix[0], 2 * limits.matrix[1], limits.matrix[2], (2, 2))]
    typical = list(map(_typical, sizes))
    return f"{arithmetic} {typical}", _by_cost(arithmetic, limits, *typical, can_part=not isinstance(sizes[-1], Size))


def _typical(size: Dim) -> int:
    """A symbolic size stands for all those between the same two powers of two, which the trace then serves."""
    if not isinstance(size, Size):
        return size
    top = 1 << max(hint(size) - 1, 31).bit_length()
    inside = size <= top and (top == 32 or size > top // 2)  # true today; asking leaves the guards
    return top * 3 // 4 if inside else hint(size)


@functools.lru_cache(1024)
def _by_cost(
    arithmetic: Arithmetic, limits: Limits, batch: int, rows: int, columns: int, depth: int, *, can_part: bool
) -> list[Tiling]:
    costs = _COSTS[arithmetic]

    def cost(option: tuple[Tiling, int]) -> float:
        tile, together = option
        turns = -(-hint(tile.groups(batch, rows, columns)) // limits.core_count)
        steps, results = -(-depth // (tile.depth * tile.split_k)), tile.rows * tile.columns
        work = tile.depth * (results * costs.multiply_add + (tile.rows + tile.columns) * costs.operand)
        combining = costs.combining + costs.combined_element * tile.split_k * batch * rows * columns / limits.core_count
        waiting = -(-turns // together) * (steps * costs.step + costs.start)
        return turns * (steps * work + results * costs.result) + waiting + combining * (tile.split_k > 1)

    return [tiling for tiling, _ in sorted(_options(arithmetic, limits, depth, can_part), key=cost)]


def _options(arithmetic: Arithmetic, limits: Limits, depth: int, can_part: bool) -> Iterator[tuple[Tiling, int]]:
    lean = _LEAN_SHAPES[arithmetic] if limits.registers <= FEW_REGISTERS else []
    for rows, columns, step, (down, across), together in _SHAPES[arithmetic] + lean:
        if limits.is_software and rows * columns > 4096:
            continue
        if arithmetic in ON_MATRICES:
            assert limits.matrix
            # Narrow subgroups have fewer registers each, so more of them share the tile.
            down *= 2 if limits.subgroup_size < 32 and rows // down > limits.matrix[0] else 1
            across *= 2 if limits.subgroup_size < 16 and columns // across > limits.matrix[1] else 1
            fits = rows % (down * limits.matrix[0]) == 0 and columns % (across * limits.matrix[1]) == 0
            band_bytes = down * limits.matrix[0] * 4 * (columns + 4) + 4 * (rows + 2 * columns)  # of sums that leave
            if not fits or down * across * limits.subgroup_size > 512 or band_bytes > limits.shared_bytes:
                continue
        step = 32 if step > 32 and depth <= 32 and arithmetic != "bytes" else step
        chunks = {"half": step // 8 + 1, "split": step // 4 + 2, "plain": step // 4 + 1, "bytes": line_chunks(step)}
        line_bytes = 16 * chunks[arithmetic]
        tiling = Tiling(arithmetic, rows, columns, step, (down, across))
        if (rows + columns) * line_bytes + tiling.floor_bytes <= limits.shared_bytes:
            for parts in (1, 2, 4, 8, 16):
                if parts == 1 or (can_part and depth >= 2 * step * parts):
                    yield tiling._replace(split_k=parts), together
