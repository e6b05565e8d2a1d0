"""Choosing how a matrix-vector product is shared among threads."""

import math
from collections.abc import Sequence

from ggml_py.backends.vulkan.kernel import Limits, is_aligned
from ggml_py.backends.vulkan.matvec import MatvecTiling, Weights, team_lanes
from ggml_py.backends.vulkan.staged_rows import chunks_per_run, most_chunks
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import ceil_div

_MOST_PLAIN = 20 << 20  # weights for one row: with more, decoding them in float32 takes longer than reading them
_SHALLOW = 640  # a depth that leaves too few threads busy without matrices
_MOST_THREADS = 512
_RESIDENT_SUBGROUPS = 32  # of one core


def matvec_tilings(
    limits: Limits, rows: int, matrices: Sequence[Weights], x: View | None, results: int
) -> list[MatvecTiling]:
    """`x` is given if it may be rounded to float16. `results` are the rows of a matrix that are read.

    The best comes first. In the others a thread has fewer columns, and then more threads share the staging.
    """
    best = _best_tiling(limits, rows, matrices, x, results)
    if limits.is_software:
        return [best]
    columns, threads = 1, team_lanes(limits, uses_matrices=False)  # of a team
    if best.uses_matrices and limits.matrix:
        columns, threads = limits.matrix[0], limits.subgroup_size
    leaner = []
    for more in 1, 2, 4:
        teams, parts = best.teams * more, max(best.parts // more, 1)
        fits = _most_partial_sums(limits) >= len(matrices) * rows * teams * columns * parts
        if fits and teams * threads * parts <= _MOST_THREADS:
            leaner.append(best._replace(columns=teams * columns, teams=teams, parts=parts))
    tilings = list(dict.fromkeys([best, *leaner]))
    return [*tilings, tilings[-1]._replace(prefetches=False)]


def _best_tiling(limits: Limits, rows: int, matrices: Sequence[Weights], x: View | None, results: int) -> MatvecTiling:
    """A workgroup's results share the work of staging, so it takes as many as still leave every core busy."""
    matrix, roots = matrices[0], len(matrices)
    if limits.is_software:
        return MatvecTiling(rows, 4, 4, 2 if matrix.depth > 256 else 1)
    are_alike = len({each.pair_order for each in matrices}) == 1 and bool(matrix.pair_order)
    can_use_matrices = limits.fragments is not None and x is not None and is_aligned(x, -1, 8) and are_alike
    gains = rows > 1 or matrix.depth <= _SHALLOW or roots * results * matrix.depth > _MOST_PLAIN
    if uses_matrices := can_use_matrices and gains:
        assert limits.matrix
        tiles = results / limits.matrix[0] / limits.core_count  # for one core
        each, teams = _tiles_and_teams(tiles, rows, roots)
        columns = each * teams * limits.matrix[0]
        wanted = 1 << int(math.log2(min(max(_RESIDENT_SUBGROUPS / (tiles * roots), 4 if teams == 1 else 2), 16)))
        most_parts = min(wanted, _MOST_THREADS // (teams * limits.subgroup_size))
    else:
        per_core, teams = results / limits.core_count, 8
        columns = 16 if per_core >= 12 and roots == 1 else 8
        most_parts = 2 if per_core >= 48 else 4 if per_core >= 20 else 8
    lanes = team_lanes(limits, uses_matrices=uses_matrices)
    most_parts = min(
        most_parts,
        most_chunks(limits.shared_bytes) // (rows * lanes * chunks_per_run(matrix.width, is_half=uses_matrices)),
        _most_partial_sums(limits) // (roots * rows * columns),
    )
    loads = ceil_div(matrix.depth, matrix.width * lanes)
    return MatvecTiling(rows, columns, teams, ceil_div(loads, ceil_div(loads, max(most_parts, 1))), uses_matrices)


def _most_partial_sums(limits: Limits) -> int:
    """In the shared memory that the staged rows leave."""
    return limits.shared_bytes // 5 // 4


def _tiles_and_teams(per_core: float, rows: int, roots: int) -> tuple[int, int]:
    """Of one workgroup, by the tiles for each core. Several rows take longer to stage, so more teams share them."""
    if per_core >= 6:
        return (1, 4) if roots > 1 else (2, 1) if rows == 1 else (2, 2)
    return 1, 1 if rows == 1 or per_core < 1.2 else 2 if per_core < 2.5 else 4
