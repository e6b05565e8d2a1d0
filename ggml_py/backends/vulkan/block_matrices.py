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

    @property
    def pair_order(self) -> tuple[int, ...]:
        """In which `paired_words` gives each eight neighbours. It is empty if they have no such form."""
        orders = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3, 4, 6, 5, 7)}
        return orders.get(self.format.bits, ()) if self.decodes_in_float16 else ()

    def float16_words(self, kernel: Kernel, run: Run, count: int) -> list[Value]:
        """The weights in pairs of neighbours."""
        bits, mask = self.format.bits, (1 << self.format.bits) - 1
        pairs = [run.words[at // 32] >> at % 32 for at in range(0, count * bits, 2 * bits)]
        return self._scaled(kernel, run, [((both << 16 - bits) & mask << 16 | both & mask, 0) for both in pairs])

    def paired_words(self, kernel: Kernel, run: Run) -> list[Value]:
        """The weights of a whole run, in pairs that lie half a word apart, which is quicker."""
        bits, mask = self.format.bits, ((1 << self.format.bits) - 1) * 0x10001
        places = [(word >> at // 8 * 8, at % 8) for word in run.words for at in range(0, 16, bits)]
        return self._scaled(kernel, run, [(word & mask << shift, shift) for word, shift in places])

    def _scaled(self, kernel: Kernel, run: Run, fields: list[tuple[Value, int]]) -> list[Value]:
        """Each word has a level in each half, shifted. They become float16 as in `_field_less`, two at once."""

        def twice(number: Any) -> Value:
            return kernel.vector([kernel.value(number, F32)] * 2).to(F16.times(2))

        scale, zero = twice(run.scale), self.format.middle if run.zero is None else run.zero
        biases = {shift: twice(zero + 2.0 ** (10 - shift)) for shift in {shift for _, shift in fields}}
        biased = [((word | (25 - shift << 10) * 0x10001).bits_as(F16.times(2)), shift) for word, shift in fields]
        return [((pair - biases[shift]).exactly() * scale).bits_as(U32) for pair, shift in biased]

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
