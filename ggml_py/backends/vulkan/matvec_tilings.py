"""Choosing how a matrix-vector product is shared among threads."""

from collections.abc import Sequence

from ggml_py.backends.vulkan.kernel import Limits
from ggml_py.backends.vulkan.matvec import MatvecTiling, Weights, team_lanes
from ggml_py.backends.vulkan.staged_rows import chunks_per_run, most_chunks
from ggml_py.ir.sizes import ceil_div


def choose_matvec_tiling(limits: Limits, rows: int, matrices: Sequence[Weights], *, is_half: bool) -> MatvecTiling:
    """A workgroup's results share the work of staging, so it takes as many as still leave every core busy."""
    matrix, roots = matrices[0], len(matrices)
    can_use_matrices = is_half and matrix.depth % 8 == 0 and all(each.pair_order for each in matrices)
    uses_matrices = can_use_matrices and limits.fragments is not None
    if limits.is_software:
        return MatvecTiling(rows, 4, 4, 2 if matrix.depth > 256 else 1)
    per_core = matrix.rows / limits.core_count
    uses_matrices &= rows > 1 or per_core >= 12
    if uses_matrices:
        assert limits.matrix
        teams = 2 if per_core * roots >= 200 else 1
        columns, team_size = teams * limits.matrix[0], limits.subgroup_size
    else:
        columns = 16 if per_core >= 24 else 8 if per_core >= 12 else 4
        teams, team_size = min(columns, 8), team_lanes(limits, uses_matrices=False)
    lanes = team_lanes(limits, uses_matrices=uses_matrices)
    threads = 128 if per_core / columns > 3 else 512 if uses_matrices else 256
    most_parts = min(
        threads // (teams * team_size),
        most_chunks(limits.shared_bytes) // (rows * lanes * chunks_per_run(matrix.width, is_half=uses_matrices)),
        limits.shared_bytes // 5 // (4 * roots * rows * columns),
    )
    loads = ceil_div(matrix.depth, matrix.width * lanes)
    return MatvecTiling(rows, columns, teams, ceil_div(loads, ceil_div(loads, max(most_parts, 1))), uses_matrices)
