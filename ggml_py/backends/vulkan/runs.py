"""Quantised weights in registers: neighbours in one block, and the forms in which kernels multiply by them."""

from typing import Any, NamedTuple

from ggml_py.backends.vulkan.kernel import Kernel
from ggml_py.backends.vulkan.values import F16, F32, I32, U32, Value
from ggml_py.compiler.views import View

EACH_BYTE = 0x01010101
PAIR_ORDERS = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3, 4, 6, 5, 7)}  # of `paired_words`, by bits


class Run(NamedTuple):
    """A weight is (level - zero) · scale - minimum."""

    words: list[Value]  # of unsigned levels, the lowest bits first
    length: int
    bits: int
    scale: Value
    zero: Value | int = 0  # an integer, unless it is a float32
    minimum: Value | None = None
    table: View | None = None  # what each level stands for

    def factors(self, kernel: Kernel) -> tuple[list[Value], Value | None]:
        """Exact numbers, and any scale that is still to be applied to them."""
        places = [(self.words[at // 32], at % 32) for at in range(0, self.length * self.bits, self.bits)]
        if self.table:
            levels = ((word >> shift & (1 << self.bits) - 1).bits_as(I32) for word, shift in places)
            return [kernel.read(self.table, level)[0] for level in levels], self.scale
        if isinstance(self.zero, Value) and self.zero.type == F32:
            return [_field_less(word, shift, self.bits, 0) - self.zero for word, shift in places], self.scale
        values = [_field_less(word, shift, self.bits, self._float_zero()) for word, shift in places]
        if self.minimum is None:
            return values, self.scale
        return [value.call("Fma", self.scale, -self.minimum) for value in values], None

    def weights(self, kernel: Kernel, times: Value | None = None) -> list[Value]:
        """`times` is a power of two."""
        values, scale = self.factors(kernel)
        if times is not None:
            scale = times if scale is None else (scale * times).exactly()
        return values if scale is None else [value * scale for value in values]

    def float16_words(self, kernel: Kernel) -> list[Value]:
        """The weights in pairs of neighbours."""
        bits, mask = self.bits, (1 << self.bits) - 1
        pairs = [self.words[at // 32] >> at % 32 for at in range(0, self.length * bits, 2 * bits)]
        return self._in_float16(kernel, [((both << 16 - bits) & mask << 16 | both & mask, 0) for both in pairs])

    def paired_words(self, kernel: Kernel) -> list[Value]:
        """The weights in pairs that lie half a word apart, which is quicker."""
        mask = ((1 << self.bits) - 1) * 0x10001
        places = [(word >> at // 8 * 8, at % 8) for word in self.words for at in range(0, 16, self.bits)]
        return self._in_float16(kernel, [(word & mask << shift, shift) for word, shift in places])

    def signed_bytes(self) -> list[Value]:
        """The levels less the zero point, in `byte_order`. Both must be below 128, unless the zero point is 128."""
        highest, mask = 0x80 * EACH_BYTE, ((1 << self.bits) - 1) * EACH_BYTE
        words = [word >> shift & mask for word in self.words for shift in range(0, 8, self.bits)]
        if isinstance(self.zero, int) and self.zero in (0, 0x80):
            return [word ^ highest if self.zero else word for word in words]
        return [((word | highest) - self.zero * EACH_BYTE) ^ highest for word in words]  # no byte borrows

    def _float_zero(self) -> Any:
        return self.zero.to(F32) if isinstance(self.zero, Value) else self.zero

    def _in_float16(self, kernel: Kernel, fields: list[tuple[Value, int]]) -> list[Value]:
        """Each word has a level in each half, shifted. They become float16 as in `_field_less`, two at once."""

        def twice(number: Any) -> Value:
            return kernel.vector([kernel.value(number, F32)] * 2).to(F16.times(2))

        scale, zero = twice(self.scale), self._float_zero()
        biases = {shift: twice(zero + 2.0 ** (10 - shift)) for shift in {shift for _, shift in fields}}
        biased = [((word | (25 - shift << 10) * 0x10001).bits_as(F16.times(2)), shift) for word, shift in fields]
        pairs = [(pair - biases[shift]).exactly() for pair, shift in biased]
        if self.minimum is None:
            return [(pair * scale).bits_as(U32) for pair in pairs]
        addend = twice(-self.minimum)
        return [pair.call("Fma", scale, addend).bits_as(U32) for pair in pairs]


def byte_order(bits: int, length: int) -> list[int]:
    """Which of a run's elements each of its `signed_bytes` is."""
    step = 8 // bits
    return [first + at + byte * step for first in range(0, length, 4 * step) for at in range(step) for byte in range(4)]


def _field_less(word: Value, shift: int, bits: int, zero: Any) -> Value:
    """Converting an integer is slow. Under the exponent at which its lowest bit is worth 1, it already is a float."""
    word, shift = word >> shift // 16 * 16, shift % 16
    exponent = 23 - shift
    biased = (word & (1 << bits) - 1 << shift | 127 + exponent << 23).bits_as(F32)
    bias = zero + 2.0**exponent
    return (biased - (bias.exactly() if isinstance(bias, Value) else bias)).exactly()
