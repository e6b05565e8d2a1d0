"""Reading a matrix that is quantised in blocks, where it lies."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan.kernel import Kernel
from ggml_py.backends.vulkan.pointwise import Place
from ggml_py.backends.vulkan.values import F16, F32, I32, U32, Value
from ggml_py.compiler.views import View
from ggml_py.ir.blocks import BlockFormat

_LONGEST_RUN = 32  # elements


class Run(NamedTuple):
    """Neighbours in one block, as they were loaded."""

    words: list[Value]
    scale: Value | None = None
    zero: Value | None = None


class BlockMatrix(NamedTuple):
    """The operands of a `dequantize`, each [rows, ...]."""

    format: BlockFormat
    depth: int
    levels: View
    block_scales: View
    zeros: View | None = None
    # As for a `Matrix` in split arithmetic, each [rows, 1]:
    scales: View | None = None
    biases: View | None = None

    @property
    def rows(self) -> int:
        return int(self.levels.shape[0])

    @property
    def along_depth(self) -> bool:
        return True

    @property
    def width(self) -> int:
        """The elements that one load brings."""
        return math.gcd(self.format.block, _LONGEST_RUN, 128 // self.format.bits)

    def of_row(self, kernel: Kernel, view: View, batch: Value, row: Value) -> Value:
        return kernel.read(view, kernel.dot([row], view.strides))[0]

    def fetch(self, kernel: Kernel, row: Value, first: Value, count: int) -> Run:
        """`count` divides `width`, and `first`."""
        bits, block, _ = self.format
        offset = kernel.dot([row], self.levels.strides) + first // (8 // bits)
        numbers = (
            kernel.read(view, kernel.dot([row, first // block], view.strides))[0].to(F32)
            for view in (self.block_scales, self.zeros)
            if view
        )
        return Run(kernel.read_words(self.levels, offset, max(count * bits // 8, 1)), *numbers)

    def unscaled(self, run: Run, count: int) -> list[Value]:
        """The levels less the zero point, exactly."""
        bits, _, table = self.format
        places = [(run.words[at * bits // 32], at * bits % 32) for at in range(count)]
        if table:
            return [_looked_up(table, word >> shift) for word, shift in places]
        is_fraction = self.zeros is not None and self.zeros.dtype.kind not in "iu"
        zero = 0 if is_fraction else self.format.middle if run.zero is None else run.zero
        values = [_field_less(word, shift, bits, zero) for word, shift in places]
        return [value - run.zero for value in values] if is_fraction else values

    @property
    def decodes_in_float16(self) -> bool:
        has_whole_zeros = self.zeros is None or self.zeros.dtype.kind in "iu"
        return self.block_scales.dtype.name == "float16" and has_whole_zeros and not self.format.table

    def float16_words(self, kernel: Kernel, run: Run, count: int) -> list[Value]:
        """The weights in pairs. A level in the low bits of 1024 is a float16, so two are decoded at once."""
        assert run.scale is not None
        bits, zero = self.format.bits, self.format.middle if run.zero is None else run.zero
        scale, bias = (
            kernel.vector([kernel.value(each, F32)] * 2).to(F16.times(2)) for each in (run.scale, zero + 1024.0)
        )
        words, mask = [], (1 << bits) - 1
        for at in range(0, count * bits, 2 * bits):
            both = run.words[at // 32] >> at % 32
            pair = (both << 16 - bits) & mask << 16 | (both & mask | 0x64006400)
            words.append(((pair.bits_as(F16.times(2)) - bias).exactly() * scale).bits_as(U32))
        return words

    def element(self, kernel: Kernel, row: Value, depth: Value) -> Value:
        run, per_byte = self.fetch(kernel, row, depth, 1), 8 // self.format.bits
        word = run.words[0] >> (depth % per_byte * self.format.bits).bits_as(U32)
        return self.unscaled(run._replace(words=[word]), 1)[0] * run.scale


def _field_less(word: Value, shift: int, bits: int, zero: Any) -> Value:
    """Converting an integer is slow. Under the exponent at which its lowest bit is worth 1, it already is a float."""
    word, shift = word >> shift // 16 * 16, shift % 16
    exponent = 23 - shift
    biased = (word & (1 << bits) - 1 << shift | 127 + exponent << 23).bits_as(F32)
    bias = zero + 2.0**exponent
    return (biased - (bias.exactly() if isinstance(bias, Value) else bias)).exactly()


def _looked_up(table: Sequence[float], field: Value) -> Value:
    """By the field's lowest bits."""
    values: list[Any] = list(table)
    for bit in range(len(table).bit_length() - 1):
        is_set = (field & 1 << bit).differs(0)
        values = [is_set.select(odd, even) for even, odd in zip(values[::2], values[1::2])]
    return values[0]


def look_up(kernel: Kernel, place: Place, table: BlockMatrix, ids: View) -> list[Value]:
    """`ids` has the result's shape."""
    (row,) = kernel.read(ids, kernel.dot(place.coordinates, ids.strides))
    return [table.element(kernel, row.to(I32), kernel.value(place.coordinates[-1]))]
