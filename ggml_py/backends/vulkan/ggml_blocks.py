"""Reading a matrix in one of ggml's quantised types.

A block of those is a structure of an odd size. On the GPU, each row has all its blocks' levels together, then all their
scales and so on, so that loads are aligned. No field changes.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ggml_py.backends.vulkan import storage
from ggml_py.backends.vulkan.kernel import Kernel
from ggml_py.backends.vulkan.runs import EACH_BYTE, Run
from ggml_py.backends.vulkan.values import F32, I32, Value
from ggml_py.compiler.views import View
from ggml_py.core.enums import Type
from ggml_py.core.quantize import Quantized
from ggml_py.core.weight_memory import let_go_of_pages
from ggml_py.ir.sizes import ceil_div, round_up


class _Packing(NamedTuple):
    """Some bits of each level. A stretch of `span` bytes has so many neighbours in its lowest bits, and so on up."""

    bits: int
    span: int

    def offset(self, first: Value) -> Value:
        return first // (self.span * 8 // self.bits) * self.span + first % self.span

    def spread(self, words: list[Value], first: Value, count: int) -> list[Value]:
        """To a byte for each level."""
        mask, per_byte = ((1 << self.bits) - 1) * EACH_BYTE, 8 // self.bits
        shift = first // self.span % per_byte * self.bits if count < self.span * per_byte else 0
        if self.span == 1:  # the product moves each of four bits to a byte of its own
            return [(words[0] >> shift + at & 15) * 0x204081 & mask for at in range(0, count, 4)]
        shifts = range(0, ceil_div(count, self.span) * self.bits, self.bits)
        return [word >> shift + more & mask for more in shifts for word in words]


class _Layout(NamedTuple):
    fields: dict[str, int]  # bytes, in a block's order. A scale of four bytes has a second one, for the minima.
    low: _Packing
    high: _Packing | None = None
    zero: int = 0
    block: int = 32  # elements
    group: int = 32  # those that share a scale


_NIBBLES, _FIFTH_BITS = _Packing(4, 16), _Packing(1, 1)
_LAYOUTS = {
    Type.Q4_0: _Layout({"scale": 2, "low": 16}, _NIBBLES, zero=8),
    Type.Q4_1: _Layout({"scale": 4, "low": 16}, _NIBBLES),
    Type.IQ4_NL: _Layout({"scale": 2, "low": 16}, _NIBBLES),
    Type.Q5_0: _Layout({"scale": 2, "high": 4, "low": 16}, _NIBBLES, _FIFTH_BITS, zero=16),
    Type.Q5_1: _Layout({"scale": 4, "high": 4, "low": 16}, _NIBBLES, _FIFTH_BITS),
    Type.Q8_0: _Layout({"scale": 2, "low": 32}, _Packing(8, 32), zero=128),
    Type.Q2_K: _Layout({"groups": 16, "low": 64, "scale": 4}, _Packing(2, 32), None, 0, 256, 16),
    Type.Q3_K: _Layout({"high": 32, "low": 64, "groups": 12, "scale": 2}, _Packing(2, 32), _Packing(1, 32), 4, 256, 16),
    Type.Q4_K: _Layout({"scale": 4, "groups": 12, "low": 128}, _Packing(4, 32), None, 0, 256),
    Type.Q5_K: _Layout({"scale": 4, "groups": 12, "high": 32, "low": 128}, _Packing(4, 32), _Packing(1, 32), 0, 256),
    Type.Q6_K: _Layout(
        {"low": 128, "high": 64, "groups": 16, "scale": 2}, _Packing(4, 64), _Packing(2, 32), 32, 256, 16
    ),
}
TYPES = frozenset(_LAYOUTS)


def _starts(kind: Type, depth: int) -> dict[str, int]:
    """Of the fields in a row. Those that are read in the largest pieces come first."""
    layout, starts, start = _LAYOUTS[kind], {}, 0
    for name, size in sorted(layout.fields.items(), key=lambda field: -math.gcd(field[1], 16)):
        starts[name], start = start, start + depth // layout.block * size
    return starts


def row_bytes(nbytes: int) -> int:
    """On the GPU, from those in ggml."""
    return int(round_up(nbytes, 16))


def by_fields(data: np.ndarray, type_number: int, depth: int) -> np.ndarray:
    kind = Type(type_number)
    blocks = data.view([(name, f"V{size}") for name, size in _LAYOUTS[kind].fields.items()])
    result = np.zeros((len(data), row_bytes(data.shape[1])), np.uint8)
    for name, start in _starts(kind, depth).items():
        field = blocks[name]
        np.ndarray(field.shape, field.dtype, result, start, (result.shape[1], field.itemsize))[...] = field
    let_go_of_pages(data)
    return result


@functools.cache
def table_for(kind: Type) -> tuple[float, ...]:
    """What its levels stand for, if they are not evenly spaced."""
    if kind != Type.IQ4_NL:
        return ()
    block = np.frombuffer(np.float16(1).tobytes() + bytes(range(16)), np.uint8)
    return tuple(Quantized(kind, block).dequantize()[:16].tolist())


class GgmlBlocks(NamedTuple):
    kind: Type
    depth: int
    table: View | None
    levels: View  # and all the rest, from `by_fields`

    @property
    def bits(self) -> int:
        """Of a level in a run."""
        return 8

    @property
    def width(self) -> int:
        return _LAYOUTS[self.kind].group

    @property
    def decodes_in_float16(self) -> bool:
        return not self.table

    @property
    def decodes_to_bytes(self) -> bool:
        return not self.table

    @property
    def has_minima(self) -> bool:
        return _LAYOUTS[self.kind].fields["scale"] == 4

    def fetch(self, kernel: Kernel, row: Value, first: Value, count: int) -> list[Value]:
        layout, starts = _LAYOUTS[self.kind], _starts(self.kind, self.depth)
        block, sizes = first // layout.block, layout.fields

        def load(field: str, offset: Value, nbytes: int) -> list[Value]:
            start = kernel.dot([row], self.levels.strides) + starts[field]
            return kernel.read_words(self.levels, start + offset, nbytes)

        fetched = [first, *load("scale", block * sizes["scale"], sizes["scale"])]
        fetched += load("low", layout.low.offset(first), min(count, layout.low.span))
        if layout.high:
            fetched += load("high", layout.high.offset(first), ceil_div(count, 8) if layout.high.span == 1 else count)
        if sizes.get("groups") == 12:
            fetched += [word for at in (0, 4, 8) for word in load("groups", block * 12 + at, 4)]
        elif "groups" in sizes:
            fetched += load("groups", first // layout.group, 1)
        return fetched

    def decode(self, fetched: list[Value], count: int) -> Run:
        layout, (first, scales, *rest) = _LAYOUTS[self.kind], fetched
        length = ceil_div(min(count, layout.low.span), 4)
        words, rest = layout.low.spread(rest[:length], first, count), rest[length:]
        if layout.high:
            length = 1 if layout.high.span == 1 else ceil_div(count, 4)
            high, rest = layout.high.spread(rest[:length], first, count), rest[length:]
            words = [low | bits << layout.low.bits for low, bits in zip(words, high)]
        if self.kind == Type.Q8_0:  # its levels are signed
            words = [word ^ 0x80 * EACH_BYTE for word in words]
        numbers = storage.unpack([scales], storage.FLOAT16, 1 + self.has_minima)
        if rest:
            factors = _group_factors(self.kind, rest, first % layout.block // layout.group)
            numbers = [number * factor.bits_as(I32).to(F32) for number, factor in zip(numbers, factors)]
        elif self.has_minima:
            numbers[1] = -numbers[1]
        return Run(words, count, 8, numbers[0], layout.zero, numbers[1] if self.has_minima else None, self.table)


def _group_factors(kind: Type, words: list[Value], group: Value) -> list[Value]:
    """The integers that multiply a block's scale, and its minimum, in one of its groups."""
    if kind == Type.Q6_K:
        return storage.unpack(words, np.dtype(np.int8), 1)
    if kind == Type.Q2_K:
        return [words[0] & 15, words[0] >> 4]
    a, b, c = (word >> group % 4 * 8 for word in words)
    if kind == Type.Q3_K:
        low = (group & 4).equals(0).select(a, b) >> group // 8 * 4 & 15
        return [(low | (c >> group // 4 * 2 & 3) << 4) - 32]
    return [(group < 4).select(own & 63, low & 15 | own >> 2 & 48) for own, low in ((a, c), (b, c >> 4))]
