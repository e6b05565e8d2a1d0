"""Choosing a product's tiling from its sizes and the device's properties. The comparisons leave guards."""

from ggml_py.plan.gpu.kernel import Limits
from ggml_py.plan.gpu.products import Tiling
from ggml_py.plan.target import Arithmetic
from ggml_py.trace.sizes import Dim, Size

MOST_THIN_ROWS = 4  # with no more, a product is a reduction for each result
SMALLEST_SPLIT_WORK = 1 << 21  # multiply-adds: smaller products gain nothing from the matrix units


def arithmetic_for(wanted: Arithmetic, limits: Limits, work: Dim) -> Arithmetic:
    """The device's nearest to what is wanted."""
    if wanted == "half" and limits.matrix:
        return "half"
    return "split" if wanted != "plain" and limits.splits and work >= SMALLEST_SPLIT_WORK else "plain"


def choose_tiling(arithmetic: Arithmetic, limits: Limits, batch: Dim, rows: Dim, columns: Dim, depth: Dim) -> Tiling:
    results, cores = batch * rows * columns, limits.core_count
    narrow = next((width for width in (16, 32, 64) if not isinstance(columns, Size) and columns <= width), 128)
    if results >= cores * 128 * narrow and not limits.is_software:
        shape = (128, narrow)
    elif results >= cores * 64 * 64 // 2:
        shape = (64, min(narrow, 64))
    else:
        shape = (32, min(narrow, 64))
    parts = 1
    while (
        not isinstance(depth, Size) and depth >= 512 * parts and 2 * parts * results <= 2 * cores * shape[0] * shape[1]
    ):
        parts *= 2
    if arithmetic == "plain":
        return Tiling(arithmetic, *shape, 16 if shape[0] > 64 else 32, (16, 16), parts)
    if limits.is_software and limits.matrix:  # each matrix product takes it a second to compile
        return Tiling(arithmetic, 2 * limits.matrix[0], 2 * limits.matrix[1], limits.matrix[2], (2, 2), parts)
    grid = {
        (128, 128): (2, 4),
        (128, 64): (4, 2),
        (128, 32): (4, 1),
        (128, 16): (4, 1),
        (64, 16): (4, 1),
        (32, 16): (2, 1),
    }
    deep = arithmetic == "half" and shape[0] < 128 and (isinstance(depth, Size) or depth > 32)
    return Tiling(arithmetic, *shape, 64 if deep else 32, grid.get(shape, (2, 2)), parts)
