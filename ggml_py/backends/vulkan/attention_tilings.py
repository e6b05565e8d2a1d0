"""The ways to divide flash attention on cooperative matrices, and the shared memory that each takes."""

from typing import Any, NamedTuple

from ggml_py.backends.vulkan.arithmetic import Arithmetic
from ggml_py.backends.vulkan.kernel import Limits
from ggml_py.backends.vulkan.tiles import Tile

LARGEST_HEAD = 128  # of one workgroup's values: its sums live in registers
LARGEST_SPLIT_WEIGHT = 2.0**14  # rather than 1, so that small weights stay in float16's range
_GRIDS = (4, 4), (4, 2), (2, 2), (2, 1), (8, 2), (16, 2), (16, 1), (8, 1), (4, 1)  # matrices of scores, down and across
# With scores in registers: subgroups, and each one's matrices of scores down and across.
_REGISTER_GRIDS = {
    "half": ((4, 2, 4), (4, 1, 2), (4, 1, 4), (8, 1, 4), (4, 2, 2)),
    "split": ((4, 2, 2), (4, 1, 4), (4, 1, 2), (8, 1, 4)),
}
_MOST_REGISTERS = 255
_BUSY = 2  # workgroups for each core


class AttentionTiling(NamedTuple):
    """A workgroup takes `queries` rows, and walks the keys `keys` at a time."""

    arithmetic: Arithmetic
    queries: int
    keys: int
    parts: int  # of the values' head, each for a workgroup of its own
    heads: tuple[int, int]  # the sizes of a key, and of such a part
    subgroups: int
    in_registers: bool = False  # the scores, which otherwise pass through shared memory
    is_doubled: bool = False  # so that the next keys and values are stored while these are read

    def registers(self, subgroup_size: int) -> int:
        """The queries, the sums, the scores, the next keys and values on their way, and some for addresses."""
        (head, columns), is_split = self.heads, self.arithmetic == "split"
        scores = self.keys if self.in_registers and not is_split else 2 * self.keys
        held, others = (head if is_split else head // 2) + columns + scores, 80 if is_split else 60  # with the repair's
        upcoming = self.keys * (head + columns) // (2 if self.in_registers and not is_split else 1)
        return (self.queries * held + upcoming) // (self.subgroups * subgroup_size) + others


class Layout:
    """Shared memory, in 16-byte chunks. The queries pass through it first, on their way into registers."""

    def __init__(self, blocks: AttentionTiling, rows: int, q: Any = None, k: Any = None, v: Any = None) -> None:
        """`rows` are those of one matrix for each subgroup."""
        arithmetic, queries, keys, *_ = blocks
        head, value_head = (size + -size % 16 for size in blocks.heads)
        self.q, self.k = Tile(q, queries, head, arithmetic), Tile(k, keys, head, arithmetic)
        self.v, self.weights = Tile(v, value_head, keys, arithmetic), Tile(None, rows, keys, arithmetic)
        self.score_pitch = keys // 4 + 1
        self.v_start = self.k.chunks
        self.side = self.weights_start = self.v_start + self.v.chunks
        # In registers, only the results take the scores' place, when the keys and values are done with.
        self.scores_start = 0 if blocks.in_registers else self.weights_start + self.weights.chunks
        self.factors_start = self.scores_start + rows * self.score_pitch
        last = self.factors_start + (queries if blocks.in_registers else queries // 4)
        self.chunks = max(last, self.side * (1 + blocks.is_doubled), self.q.chunks)


def _fits(blocks: AttentionTiling, limits: Limits) -> bool:
    assert limits.matrix
    # Operands that are not contiguous in depth are padded along the other side.
    chunks = Layout(blocks, blocks.subgroups * limits.matrix[0]).chunks
    chunks += (2 + 2 * blocks.is_doubled) * max(*blocks.heads, blocks.keys) + blocks.queries * blocks.in_registers // 2
    chunks += blocks.heads[1] // 4 + 4 if blocks.arithmetic == "split" else 0  # the values' floors
    has_room = 16 * chunks <= limits.shared_bytes and blocks.subgroups * limits.subgroup_size <= 512
    return has_room and blocks.keys * limits.matrix[0] >= 8 * limits.subgroup_size


def _in_registers(blocks: AttentionTiling, limits: Limits, rows: int) -> list[AttentionTiling]:
    assert limits.matrix
    (m, n, _), tilings = limits.matrix, []
    for subgroups, down, across in _REGISTER_GRIDS[blocks.arithmetic]:
        tiling = blocks._replace(queries=subgroups * down * m, keys=across * n, subgroups=subgroups, in_registers=True)
        tiling = tiling._replace(is_doubled=_fits(tiling._replace(is_doubled=True), limits))
        if _fits(tiling, limits) and tiling.registers(limits.subgroup_size) <= _MOST_REGISTERS:
            tilings.append(tiling)
    fewest = min((each.queries for each in tilings), default=0)
    return sorted(tilings, key=lambda each: each.queries > max(fewest, rows // (_BUSY * limits.core_count)))


def matrix_tilings(
    arithmetic: Arithmetic, limits: Limits, head: int, value_head: int, rows: int
) -> list[AttentionTiling]:
    """For so many queries in all, the best first. There are none if heads of this size do not fit."""
    assert limits.matrix
    (m, n, _), fewest_parts = limits.matrix, 2 if value_head > LARGEST_HEAD and value_head % 2 == 0 else 1
    grids = [(2, 2)] if limits.is_software else _GRIDS
    tilings: list[AttentionTiling] = []
    for parts in (each for each in (fewest_parts, 2 * fewest_parts, 4 * fewest_parts) if value_head % each == 0):
        heads = head, value_head // parts
        through_shared = [
            AttentionTiling(arithmetic, down * m, across * n, parts, heads, down) for down, across in grids
        ]
        if parts == fewest_parts and limits.fragments and limits.fragments.sums_are_operands:
            tilings += _in_registers(through_shared[0], limits, rows * parts)
        tilings += [each for each in through_shared if _fits(each, limits)]
        if not tilings:
            break
    return tilings
