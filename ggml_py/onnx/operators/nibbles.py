"""Matmuls with 4-bit weights that keep their size, and float32's accuracy.

Each run decodes a piece at a time. The bytes are stored with scales and columns along the last axis, and the low and
the high nibbles each make a matrix of their own, so that decoding is plain arithmetic on long rows.
"""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.core.weight_memory import let_go_of_pages
from ggml_py.ir.constants import keep_as
from ggml_py.ir.node import Node, constant, emit
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.values import constant_value

_LARGEST_PIECE = 1 << 22  # weights: decoded, they should stay in the cache
_MOST_PIECES = 64
_MIDDLE = 7.5 / 16  # of the fractions that a low nibble adds to a byte's sixteenth
_rearranged: WeakKeyDictionary[Node, dict[tuple[int, ...], list[Node]]] = WeakKeyDictionary()


def _pieces(weights: Array, shape: tuple[int, ...]) -> list[Array]:
    """Of a constant [pieces, columns, blocks, rest], each as [rest, blocks · columns]. They replace it in memory."""
    node, forms = weights.node, _rearranged.setdefault(weights.node, {})
    if shape not in forms:
        value = constant_value(node)
        stored, original = np.ascontiguousarray(value.reshape(shape).transpose(0, 3, 2, 1)), value.shape
        forms[shape] = [constant(piece.reshape(shape[3], -1)) for piece in stored]
        keep_as(node, lambda: stored.transpose(0, 3, 2, 1).reshape(original))
        let_go_of_pages(value)
    return [Array(piece) for piece in forms[shape]]


def _decoded(packed: Array, scales: Array, zeros: Array | float) -> tuple[Array, Array]:
    # Marked so that it is not folded into a constant.
    byte = Array(emit("cast", [packed.node], packed.shape, FLOAT32, dtype=FLOAT32, varies=True))
    low = xp.round(byte * (-1 / 16) + _MIDDLE) * 16 + byte
    high = xp.round(byte * (1 / 16) + -_MIDDLE)
    return (low - zeros) * scales, (high - zeros) * scales


def times_nibbles(a: Array, packed: Array, scales: Array, zeros: Array | None, width: int, block_size: int) -> Array:
    """`a` [..., depth] by constants for `width` columns in whole blocks: the bytes, and a number for each block."""
    *batch, depth = a.shape
    blocks, half = int(depth) // block_size, block_size // 2
    fewest = math.ceil(width * int(depth) / _LARGEST_PIECE)
    count = next((each for each in range(fewest, _MOST_PIECES) if width % each == 0), 1)
    shape = (count, width // count, blocks)
    pairs = xp.permute_dims(xp.reshape(a.astype(FLOAT32), (math.prod(batch), blocks, half, 2)), (3, 0, 2, 1))
    even, odd = xp.reshape(pairs, (2, math.prod(batch), half * blocks))
    levels: list[Any] = (
        [8.0] * count if zeros is None else [each.astype(FLOAT32) for each in _pieces(zeros, (*shape, 1))]
    )
    parts = []
    for piece, factors, middle in zip(_pieces(packed, (*shape, half)), _pieces(scales, (*shape, 1)), levels):
        low, high = (xp.reshape(each, (half * blocks, -1)) for each in _decoded(piece, factors.astype(FLOAT32), middle))
        parts.append(even @ low + odd @ high)
    return xp.reshape(xp.concat(parts, axis=1), (*batch, width)).astype(a.dtype)
