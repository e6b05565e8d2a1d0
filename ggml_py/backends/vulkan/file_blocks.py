"""Reading a matrix in a model file's own blocks, where it lies."""

import math
from typing import NamedTuple

from ggml_py.backends.vulkan import storage
from ggml_py.backends.vulkan.kernel import Kernel
from ggml_py.backends.vulkan.runs import Run
from ggml_py.backends.vulkan.values import Value
from ggml_py.compiler.views import View

_LONGEST_RUN = 32  # elements


class FileBlocks(NamedTuple):
    """A `BlockFormat` and its operands."""

    bits: int
    block: int
    table: View | None
    levels: View
    scales: View
    zeros: View | None = None

    @property
    def width(self) -> int:
        return math.gcd(self.block, _LONGEST_RUN, 128 // self.bits)

    @property
    def decodes_in_float16(self) -> bool:
        return self.scales.dtype == storage.FLOAT16 and self._has_whole_levels

    @property
    def decodes_to_bytes(self) -> bool:
        return self._has_whole_levels and (self.bits < 8 or self.zeros is None)

    @property
    def has_minima(self) -> bool:
        return False

    @property
    def _has_whole_levels(self) -> bool:
        return not self.table and (self.zeros is None or self.zeros.dtype.kind in "iu")

    def fetch(self, kernel: Kernel, row: Value, first: Value, count: int) -> list[Value]:
        offset = kernel.dot([row], self.levels.strides) + first // (8 // self.bits)
        words = kernel.read_words(self.levels, offset, max(count * self.bits // 8, 1))
        if count * self.bits < 8:
            words = [words[0] >> first % (8 // self.bits) * self.bits]
        scale, *zeros = (
            kernel.read_words(view, kernel.dot([row, first // self.block], view.strides), 1)[0]
            for view in (self.scales, self.zeros)
            if view
        )
        return [scale, *zeros, *words]

    def decode(self, fetched: list[Value], count: int) -> Run:
        views = [view for view in (self.scales, self.zeros) if view]
        scale, *zeros = (storage.unpack([word], view.dtype, 1)[0] for word, view in zip(fetched, views))
        zero = zeros[0] if zeros else 1 << self.bits - 1
        return Run(fetched[len(views) :], count, self.bits, scale, zero, table=self.table)
