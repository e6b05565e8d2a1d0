"""Choosing how a matrix-vector product is shared among threads."""

import math
from collections.abc import Sequence

from ggml_py.backends.vulkan.kernel import Limits, is_aligned
from ggml_py.backends.vulkan.matvec import MatvecTiling, Weights, team_lanes
from ggml_py.backends.vulkan.staged_rows import chunks_per_run, most_chunks
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import ceil_div

_MOST_PLAIN = 20 << 20  # weights for one row: with more, decoding them in float32 takes longer than reading them
_RESIDENT_SUBGROUPS = 32  # of one core


def choose_matvec_tiling(limits: Limits, rows: int, matrices: Sequence[Weights], x: View | None) -> MatvecTiling:
    """`x` is given if it may be rounded to float16.

    A workgroup's results share the work of staging, so it takes as many as still leave every core busy.
    """
    matrix, roots = matrices[0], len(matrices)
    if limits.is_software:
        return MatvecTiling(rows, 4, 4, 2 if matrix.depth > 256 else 1)
    are_alike = len({each.pair_order for each in matrices}) == 1 and bool(matrix.pair_order)
    can_use_matrices = limits.fragments is not None and x is not None and is_aligned(x, -1, 8) and are_alike
    uses_matrices = can_use_matrices and (rows > 1 or roots * matrix.rows * matrix.depth > _MOST_PLAIN)
    if uses_matrices:
        assert limits.matrix
        tiles = matrix.rows / limits.matrix[0] / limits.core_count  # for one core
        each, teams = (1, 1) if tiles < 6 else (2, 1) if rows == 1 else (2, 2) if roots == 1 else (1, 4)
        columns = each * teams * limits.matrix[0]
        wanted = 1 << int(math.log2(min(max(_RESIDENT_SUBGROUPS / (tiles * roots), 4 if teams == 1 else 2), 16)))
        most_parts = min(wanted, 512 // (teams * limits.subgroup_size))
    else:
        per_core = matrix.rows / limits.core_count
        columns, teams = (16, 8) if per_core >= 24 else (8, 4) if per_core >= 12 else (4, 4)
        teams = max(teams, limits.subgroup_size // team_lanes(limits, uses_matrices=False))
        columns = max(columns, teams)
        most_parts = 2 if per_core >= 48 else 32 // teams
    lanes = team_lanes(limits, uses_matrices=uses_matrices)
    most_parts = min(
        most_parts,
        most_chunks(limits.shared_bytes) // (rows * lanes * chunks_per_run(matrix.width, is_half=uses_matrices)),
        limits.shared_bytes // 5 // (4 * roots * rows * columns),
    )
    loads = ceil_div(matrix.depth, matrix.width * lanes)
    return MatvecTiling(rows, columns, teams, ceil_div(loads, ceil_div(loads, max(most_parts, 1))), uses_matrices)
