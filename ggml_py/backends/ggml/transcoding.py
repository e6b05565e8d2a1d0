"""Matrices in blocks as ggml's types, whose kernels are the CPU's fastest for a few rows. No level changes."""

import numpy as np

from ggml_py.compiler.quantized import LARGEST_WEIGHT, SMALLEST_SCALE, factors_for
from ggml_py.compiler.solid_blocks import sampled_sizes, solid_blocks
from ggml_py.core.enums import Type
from ggml_py.core.weight_memory import let_go_of_pages
from ggml_py.ir import ops
from ggml_py.ir.blocks import pack, unpack
from ggml_py.ir.constants import derived
from ggml_py.ir.node import Node, emit
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.values import constant_value
from ggml_py.raw import lib

UINT8 = np.dtype(np.uint8)
_BLOCK = 32  # elements, in all three types
_MIDDLES = {Type.Q4_0: 8, Type.Q5_0: 16}
_SCALE_EXPONENT = 11  # a scale is brought below this power of two
_BEYOND_FLOAT16 = (1 << 13) - 1  # bits of a float32
_PIECE = 1 << 19  # weights that are rearranged at a time, in cache
_LOW_NIBBLES = np.uint64(0x0F0F_0F0F_0F0F_0F0F)


def without_zero_points(matrix: Node) -> Node:
    """With the middle level for zero, if it is faster to add `offsets_of` its blocks apart; or else the matrix itself.

    A weight is then the sum of two terms, only one of which meets a rounded operand. So they must not cancel.
    """
    format, (levels, scales, *zeros) = matrix.attrs["format"], matrix.inputs
    if not zeros or format.bits == 2 or matrix.shape[1] % format.block or _is_centred(matrix):
        return matrix
    centred = emit("dequantize", [levels, scales], matrix.shape, FLOAT32, **matrix.attrs)
    is_no_larger = (sampled_sizes(centred).sum(1, float) <= 2 * sampled_sizes(matrix).sum(1, float)).all()
    return centred if is_no_larger and solid_blocks(matrix).all() else matrix


def offsets_of(matrix: Node) -> Node:
    """For each block, what its middle level stands for."""
    _, scales, zeros = matrix.inputs
    return derived(_offsets, [scales, zeros], scales.shape, FLOAT32, matrix.attrs["format"].middle)


def _offsets(scales: np.ndarray, zeros: np.ndarray, middle: int) -> np.ndarray:
    return (middle - zeros.astype(FLOAT32)) * scales.astype(FLOAT32)


def _is_centred(matrix: Node) -> bool:
    return all((constant_value(zeros) == matrix.attrs["format"].middle).all() for zeros in matrix.inputs[2:])


def type_for(matrix: Node) -> Type | None:
    """A level less its zero point may take one more bit.

    Q4_1 would not need it, but rounds its offset and the operand's sum, so a weight of zero lets a large value through.
    """
    format, (_, _, *zeros) = matrix.attrs["format"], matrix.inputs
    if format.table or format.block % _BLOCK or matrix.shape[1] % _BLOCK or any(each.dtype != UINT8 for each in zeros):
        return None
    if format.bits == 2 or _is_centred(matrix):
        return Type.Q8_0 if format.bits == 8 else Type.Q4_0
    return Type.Q5_0 if format.bits == 4 else None


def transcoded(matrix: Node, kind: Type, parts: int) -> Node | None:
    """Its scales are rounded to float16, after division by a factor for each row if they are beyond that's range.

    None if one would not survive, or with three `parts` to the other operand, if one would change at all.
    """
    format, (levels, scales, *zeros), (rows, width) = matrix.attrs["format"], matrix.inputs, map(int, matrix.shape)
    one = factors = ops.broadcast(ops.scalar(1, FLOAT32), (rows, 1))
    if scales.dtype != np.float16:
        sizes = np.abs(values := constant_value(scales), dtype=FLOAT32)
        let_go_of_pages(values)
        if not sizes.max() < LARGEST_WEIGHT:
            return None
        if not _suit_float16(sizes):
            factors = derived(_row_factors, [scales], (rows, 1), FLOAT32)
            if not _suit_float16(sizes := sizes / _row_factors(sizes)):
                return None
        if parts > 2 and (sizes.view(np.uint32) & _BEYOND_FLOAT16).any():
            return None
    points = zeros[0] if zeros else ops.broadcast(ops.scalar(format.middle, UINT8), scales.shape)
    shape = rows, width // _BLOCK * lib.ggml_type_size(kind)
    numbers = format.bits, format.block, width, kind.value
    data = derived(_in_ggml_blocks, [levels, scales, points, factors], shape, UINT8, *numbers)
    attrs = matrix.attrs | {"format": kind, "parts": parts}
    result = emit("dequantize", [data], matrix.shape, FLOAT32, **attrs)
    return result if factors is one else ops.elementwise("multiply", result, factors)


def _suit_float16(sizes: np.ndarray) -> bool:
    return bool(sizes.max() < 2**_SCALE_EXPONENT and not sizes[sizes < SMALLEST_SCALE].any())


def _row_factors(scales: np.ndarray) -> np.ndarray:
    return factors_for(np.abs(scales, dtype=FLOAT32).max(1, keepdims=True), _SCALE_EXPONENT, FLOAT32)


def _in_ggml_blocks(
    levels: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    factors: np.ndarray,
    bits: int,
    block: int,
    width: int,
    type_number: int,
) -> np.ndarray:
    kind, rows, count = Type(type_number), len(levels), width // _BLOCK
    result, step = np.empty((rows, count, lib.ggml_type_size(kind)), UINT8), max(_PIECE // width, 1)

    def for_each_block(numbers: np.ndarray) -> np.ndarray:
        return numbers.repeat(block // _BLOCK, 1)[:, :count, None]

    for piece in (slice(start, start + step) for start in range(0, rows, step)):
        rounded = scales[piece] if scales.dtype == np.float16 else (scales[piece] / factors[piece]).astype(np.float16)
        result[piece, :, :2] = for_each_block(rounded).view(UINT8)
        fields = levels[piece, : width * bits // 8].reshape(-1, count, _BLOCK * bits // 8)
        if kind == Type.Q8_0:
            result[piece, :, 2:] = fields ^ 0x80
            continue
        if (kind, bits) != (Type.Q4_0, 4):
            centred = unpack(fields, bits) + (_MIDDLES[kind] - for_each_block(zeros[piece]))
            fields = pack(centred & 15, 4)
            if kind == Type.Q5_0:
                result[piece, :, 2:6] = np.packbits(centred >> 4, -1, bitorder="little")
        result[piece, :, -_BLOCK // 2 :] = _halves_side_by_side(fields)
    for each in levels, scales:
        let_go_of_pages(each)
    return result.reshape(rows, -1)


def _halves_side_by_side(nibbles: np.ndarray) -> np.ndarray:
    """A file's byte holds two neighbours. ggml's holds an element of a block's first half, and one of its second."""
    words = np.ascontiguousarray(nibbles).view(np.uint64)
    first, second = words[..., 0], words[..., 1]
    even = first & _LOW_NIBBLES | (second & _LOW_NIBBLES) << 4
    odd = first >> 4 & _LOW_NIBBLES | second & ~_LOW_NIBBLES
    return (even.view(UINT8) | np.left_shift(odd.view(UINT8), 8, dtype=np.uint16)).view(UINT8).reshape(nibbles.shape)
