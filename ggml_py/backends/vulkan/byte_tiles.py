"""Tiles of signed bytes, for a GPU that has integer dot products and no matrix units."""

import math
from typing import Any

from ggml_py.backends.vulkan import storage
from ggml_py.backends.vulkan.block_matrices import BlockMatrix
from ggml_py.backends.vulkan.kernel import Kernel, is_aligned
from ggml_py.backends.vulkan.runs import EACH_BYTE, byte_order
from ggml_py.backends.vulkan.spirv import Shared
from ggml_py.backends.vulkan.tiles import Matrix, runs_of_tile
from ggml_py.backends.vulkan.values import F32, U32, Value, dot_bytes

_ROUNDER = 1.5 * 2**23  # a small number added to it is rounded to an integer, and that lies in the lowest bits
_SMALLEST_PEAK = 8 << 23  # as bits: its scale is still a normal number


def suits_bytes(a: Matrix, b: BlockMatrix) -> bool:
    return b.blocks.decodes_to_bytes and b.width >= 16 and b.depth % b.width == 0 and is_aligned(a.view, -1, 8)


def line_chunks(depth: int) -> int:
    """At most."""
    return (depth // 16 + depth // 32) | 1


class ByteTile:
    """Each line has its runs' bytes, and then two numbers for each run: its scale, and a factor of the minimum's term.

    The weights' tile takes their levels as they are. The other operand is rounded on its way in, a run at a time.
    """

    def __init__(self, source: Matrix | BlockMatrix, weights: BlockMatrix, rows: int, depth: int) -> None:
        self.source, self.rows, self.depth = source, rows, depth
        self.width, self.has_minima, self._bits = weights.width, weights.blocks.has_minima, weights.blocks.bits
        self._pitch = (depth // 16 + depth // self.width // 2) | 1
        self.chunks = rows * self._pitch

    def aim(self, kernel: Kernel, batch: Value, first_row: Any) -> None:
        self._kernel, self._batch = kernel, batch
        self._runs = runs_of_tile(kernel, self.source, first_row, self.rows, self.depth, self.width)

    def fetch(self, first_depth: Any) -> list[tuple[Value, list[Value]]]:
        """For each run whether it counts, and its words."""
        kernel, source, last = self._kernel, self.source, int(self.source.depth) - self.width
        fetched = []
        for _, along, row in self._runs:
            depth = (first_depth + along).at_most(last)
            if isinstance(source, BlockMatrix):
                words = source.fetch(kernel, row, depth, self.width)
            else:
                words = kernel.read_words(source.view, source.start(kernel, self._batch, row) + depth, self.width)
            fetched.append((first_depth + along <= last, words))
        return fetched

    def keep(self, fetched: Any, shared: Shared, first_chunk: Any) -> None:
        kernel, source = self._kernel, self.source
        for (line, along, _), (counts, loaded) in zip(self._runs, fetched):
            if isinstance(source, BlockMatrix):
                run = source.decode(loaded, self.width)
                words, numbers = run.signed_bytes(), [run.scale, run.minimum]
            else:
                words, numbers = self._rounded(storage.unpack(loaded, source.view.dtype, self.width))
            start, at = first_chunk + line * self._pitch, along // self.width * 2
            for chunk in range(self.width // 16):
                shared[start + along // 16 + chunk] = kernel.vector(words[4 * chunk : 4 * chunk + 4])
            for lane, number in enumerate(numbers[: 1 + self.has_minima]):
                assert number is not None
                shared[start + self.depth // 16 + at // 4, at % 4 + lane] = counts.select(number, 0).bits_as(U32)

    def read(self, shared: Shared, first_chunk: Any, line: Value, run: Value) -> tuple[list[Value], list[Value]]:
        """A run's words, and its numbers."""
        start, chunks = first_chunk + line * self._pitch, self.width // 16
        words = [word for chunk in range(chunks) for word in shared[start + run * chunks + chunk].parts()]
        lanes = range(1 + self.has_minima)
        return words, [shared[start + self.depth // 16 + run // 2, run % 2 * 2 + lane].bits_as(F32) for lane in lanes]

    def _rounded(self, values: list[Value]) -> tuple[list[Value], list[Value | None]]:
        """Bytes cannot hold infinity or NaN, so then the scale is NaN."""
        peak = self._kernel.constant(_SMALLEST_PEAK, U32)
        for value in values:
            peak = peak.at_least(value.bits_as(U32) & 0x7FFFFFFF)
        scale = (peak < 0x7F800000).select(peak.bits_as(F32) * (1 / 127), math.nan)
        inverse, order = 1 / scale, byte_order(self._bits, self.width)
        levels = [values[at].call("Fma", inverse, _ROUNDER).bits_as(U32) for at in order]
        words = storage.pack(levels, storage.UINT8)
        total = dot_bytes(words, [self._kernel.constant(EACH_BYTE, U32)] * len(words)) if self.has_minima else None
        return words, [scale, None if total is None else total.to(F32) * -scale]
