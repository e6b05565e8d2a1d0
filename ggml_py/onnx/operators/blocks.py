"""Constant integers with a scale for each block, as the operands of the primitive `dequantize`."""

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import FLOAT32, normalize_axis
from ggml_py.ir import ops
from ggml_py.ir.blocks import BlockFormat, pack
from ggml_py.ir.constants import derived, row_major
from ggml_py.ir.reference import integer_limits, is_integer
from ggml_py.ir.sizes import round_up
from ggml_py.onnx.operators.casts import convert

UINT8 = np.dtype(np.uint8)
_BAND = 256  # rows that are unpacked at a time


def are_constant(*operands: Array | None) -> bool:
    return all(each is None or each.node.is_constant for each in operands)


def as_scales(scales: Array) -> Array:
    return scales if scales.dtype == np.float16 else convert(scales, FLOAT32)


def in_blocks(
    x: Array, scales: Array, zero_points: Array | None, axis: int, block: int, dtype: np.dtype
) -> Array | None:
    """`(x - zero_points) * scales`, if that is a constant matrix which can stay in its blocks. The shapes must fit."""
    is_matrix = x.ndim == scales.ndim == 2 and are_constant(x, scales, zero_points) and x.size > 0
    if not (is_matrix and is_integer(x.dtype) and (bits := integer_limits(x.dtype).bits) in (2, 4, 8)):
        return None
    if normalize_axis(axis, 2) == 0:
        turned = in_blocks(x.T, scales.T, None if zero_points is None else zero_points.T, 1, block, dtype)
        return None if turned is None else turned.T
    rows, width = map(int, x.shape)
    block = min(block, int(round_up(width, 8 // bits)))
    if block <= 0 or block * bits % 8:
        return None

    def as_bytes(integers: Array, field_bits: int, length: int) -> Array:
        shape = (rows, length * field_bits // 8)
        return Array(derived(_counted_from_lowest, [integers.node], shape, UINT8, field_bits, length))

    operands = [as_bytes(x, bits, int(round_up(width, block))), as_scales(scales)]
    if zero_points is not None:
        operands.append(as_bytes(zero_points, 8, int(scales.shape[1])))
    elif integer_limits(x.dtype).min == 0:
        operands.append(xp.zeros(scales.shape, dtype=UINT8))
    return Array(ops.dequantize([each.node for each in operands], BlockFormat(bits, block), x.shape, dtype))


def _counted_from_lowest(integers: np.ndarray, bits: int, length: int) -> np.ndarray:
    """As rows of `length` fields. Flipping a signed type's highest bit makes its zero the middle level."""
    limits = integer_limits(integers.dtype)
    result = np.empty((len(integers), length * bits // 8), UINT8)
    for band in (slice(start, start + _BAND) for start in range(0, len(integers), _BAND)):
        levels = row_major(integers[band].view(UINT8)) & (1 << limits.bits) - 1 ^ -int(limits.min)
        result[band] = pack(np.pad(levels, [(0, 0), (0, length - levels.shape[1])]), bits)
    return result
