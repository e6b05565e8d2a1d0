"""Weights quantised in blocks and packed several to a byte, as language models have them."""

import math
from typing import Literal

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import normalize_axis
from ggml_py.ir import ops
from ggml_py.ir.blocks import BlockFormat, pack, unpack
from ggml_py.ir.constants import derived
from ggml_py.ir.node import constant
from ggml_py.ir.ops import require
from ggml_py.ir.reference import is_float
from ggml_py.ir.sizes import ceil_div
from ggml_py.ir.values import constant_value
from ggml_py.onnx.operators.blocks import are_constant, as_scales, in_blocks
from ggml_py.onnx.operators.casts import convert
from ggml_py.onnx.operators.common import along, require_shape, widen
from ggml_py.onnx.operators.microsoft_fused import MICROSOFT, plus
from ggml_py.onnx.operators.quantized import FLOAT32, UINT8, spread
from ggml_py.onnx.registry import Flag, operator

Bits = Literal[2, 4, 8]
INT8_ACTIVATIONS = 4  # an accuracy_level
# What bitsandbytes' levels stand for. In FP4, the highest bit is the sign.
_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0.0, 0.0625, 8, 12, 4, 6, 2, 3))
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


def unpacked(packed: Array, bits: int) -> Array:
    """Each byte of the last axis as its fields, lowest first."""
    return xp.flatten(xp.stack([packed >> shift & (2**bits - 1) for shift in range(0, 8, bits)], axis=-1), -2)


def _order_by_block(column_blocks: Array, rows: Array, depth: int, block: int, bits: int) -> Array | None:
    """GPTQ scatters each block's columns. The order that gathers them, if all blocks are full."""
    if not are_constant(column_blocks, rows) or depth % block or block * bits % 8:
        return None
    order = np.argsort(blocks := constant_value(column_blocks.node), kind="stable")
    return Array(constant(order)) if np.array_equal(blocks[order], np.arange(depth) // block) else None


def _reordered(levels: np.ndarray, order: np.ndarray, bits: int) -> np.ndarray:
    return pack(unpack(levels, bits).take(order, 1), bits)


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Array,
    packed: Array,
    scales: Array,
    zero_points: Array | None = None,
    column_blocks: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: Bits = 4,
    weight_prepacked: Literal[0] = 0,
) -> Array:
    """`accuracy_level` only permits a coarser matmul. Empty weights stand for zeros."""
    require(block_size > 0 and a.shape[-1:] == (K,), f"cannot multiply {list(a.shape)} by {K} rows in {block_size}s")
    require_shape("bias", bias, (N,))
    if packed.size == 0:
        return plus(xp.zeros((*a.shape[:-1], N), dtype=a.dtype), bias)
    blocks = ceil_div(K, block_size)
    packs_zeros = zero_points is not None and zero_points.dtype == UINT8
    zeros = ceil_div(blocks * bits, 8) if packs_zeros else blocks
    require_shape("B", packed, (N, blocks, block_size * bits // 8))
    require_shape("scales", scales, (N, blocks), (N * blocks,), B=packed)
    require_shape("zero_points", zero_points, (N, zeros), (N * zeros,), B=packed)
    require_shape("g_idx", column_blocks, (K,), (blocks * block_size,), B=packed)
    rows = xp.flatten(packed, 1)
    if zero_points is not None and packs_zeros:
        zero_points = unpacked(xp.reshape(zero_points, (N, -1)), bits)[:, :blocks]
    numbers = [xp.reshape(each, (N, blocks)) for each in (scales, zero_points) if each is not None]
    if column_blocks is not None and (order := _order_by_block(column_blocks, rows, K, block_size, bits)) is not None:
        a, column_blocks = xp.take(a, order, axis=-1), None
        rows = Array(derived(_reordered, [rows.node, order.node], rows.shape, UINT8, bits))
    if column_blocks is None and block_size * bits % 8 == 0:
        operands, format = [each.node for each in (rows, *numbers)], BlockFormat(bits, block_size)
        weights = ops.dequantize(operands, format, (N, K), a.dtype, is_coarse=accuracy_level == INT8_ACTIVATIONS)
        return plus(a @ Array(weights).T, bias)
    levels = unpacked(rows, bits)[:, :K]

    def by_column(parameter: Array) -> Array:
        parameter = xp.reshape(parameter, (N, blocks)).astype(np.float32)
        return spread(parameter, levels, 1, block_size) if column_blocks is None else parameter[:, column_blocks[:K]]

    middle = 2.0 ** (bits - 1) if zero_points is None else by_column(zero_points)
    return plus(a @ ((levels - middle) * by_column(scales)).astype(a.dtype).T, bias)


@operator("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    a: Array,
    packed: Array,
    peaks: Array,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: Flag = 0,
    transB: Flag = 1,
) -> Array:
    """Its blocks run on from one row into the next, and a byte's high bits come first."""
    require(K > 0 and N > 0, f"cannot multiply by {N} rows of {K}")
    require(block_size > 0 and block_size % 2 == 0, f"blocks of {block_size} do not fill whole bytes")
    require(a.shape[-1:] == (K if transB else N,), f"cannot multiply {list(a.shape)} by {N} rows of {K}")
    packed, peaks = xp.flatten(packed), as_scales(xp.flatten(peaks))
    require_shape("B", packed, (ceil_div(N * K, 2),))
    require_shape("absmax", peaks, (ceil_div(N * K, block_size),))
    rows, width = (1, N * K) if K % 2 else (N, K)
    block = math.gcd(width + width % 2, block_size)  # these end where the rows do
    scales = xp.repeat(peaks, min(block_size, N * K + 1) // block)[: rows * ceil_div(width, block)]
    operands = [xp.reshape(each, (rows, -1)).node for each in (packed << 4 | packed >> 4, scales)]
    format = BlockFormat(4, block, _NF4 if quant_type else _FP4)
    weights = xp.reshape(Array(ops.dequantize(operands, format, (rows, width), a.dtype)), (N, K))
    return a @ (weights.T if transB else weights)


def _table_in_blocks(table: Array, scales: Array, zero_points: Array | None, bits: int, block: int) -> Array | None:
    """A constant matrix with blocks along its rows. Bytes hold it as they do for MatMulNBits, which may share them."""
    if table.dtype != UINT8:
        return in_blocks(table, scales, zero_points, 1, block, scales.dtype)
    shape = (table.shape[0], table.shape[1] * 8 // bits)
    if not are_constant(table, scales, zero_points) or block <= 0 or block * bits % 8 or shape[1] % block:
        return None
    zeros = [] if zero_points is None else [unpacked(zero_points, bits)[:, : scales.shape[1]]]
    operands = [each.node for each in (table, as_scales(scales), *zeros)]
    return Array(ops.dequantize(operands, BlockFormat(bits, block), shape, scales.dtype))


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    table: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Only what is picked is dequantised. An index out of range gives zeros, as the operator's definition says."""
    axis, blocked = normalize_axis(gather_axis, table.ndim), normalize_axis(quantize_axis, table.ndim)
    fields = 8 // bits if table.dtype == UINT8 else 1
    require(fields == 1 or axis < table.ndim - 1, "cannot gather along the packed axis")
    shape = (*table.shape[:-1], table.shape[-1] * fields)
    block_size = block_size or int(shape[blocked])
    per_block = (*shape[:blocked], ceil_div(shape[blocked], block_size), *shape[blocked + 1 :])
    require_shape("scales", scales, per_block, data=table)
    require_shape("zero_points", zero_points, (*per_block[:-1], ceil_div(per_block[-1], fields)), scales=scales)
    inside = (-shape[axis] <= indices) & (indices < shape[axis])
    rows = xp.check_index(xp.where(inside, indices, 0), shape[axis])
    has_rows = (table.ndim, axis, blocked) == (2, 0, 1)
    if has_rows and (matrix := _table_in_blocks(table, scales, zero_points, bits, block_size)) is not None:
        return xp.where(inside[..., None], Array(ops.take(matrix.node, rows.node, 0)), 0)

    def picked(x: Array, rows: Array) -> Array:
        if x.dtype == UINT8:
            return unpacked(xp.take(x, rows, axis=axis), bits).astype(np.float32)
        return xp.take(convert(x, FLOAT32 if is_float(x.dtype) else np.dtype(np.int8)), rows, axis=axis)

    levels = picked(table, rows)

    def by_element(parameter: Array, count: int) -> Array:
        chosen = picked(parameter, rows // block_size if blocked == axis else rows)[..., : count or None]
        return (
            chosen
            if blocked == axis
            else spread(chosen, levels, blocked + (blocked > axis) * (rows.ndim - 1), block_size)
        )

    middle = 2 ** (bits - 1) if table.dtype == UINT8 else 0
    if zero_points is not None:
        middle = by_element(zero_points, int(per_block[-1]) if fields > 1 else 0)
    y = (levels - middle) * by_element(widen(scales), 0)
    return xp.where(along(inside, axis, y.ndim) if y.ndim else inside, y, 0).astype(scales.dtype)
