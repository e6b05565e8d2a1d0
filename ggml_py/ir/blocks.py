"""Matrices whose rows are quantised in blocks, each with a scale and perhaps a zero point."""

import functools
from typing import NamedTuple

import numpy as np


class BlockFormat(NamedTuple):
    """The operands of `dequantize`, all with a row for each of the matrix's:

    - levels: bytes that hold whole blocks of unsigned fields, the lowest bits first;
    - scales: a float for each block;
    - and perhaps zero points: a byte or a float for each block. Without them, the middle level stands for zero.
    """

    bits: int  # 2, 4 or 8
    block: int  # elements, which fill whole bytes. The last block of a row may reach past its end.
    table: tuple[float, ...] = ()  # what each level stands for, if that is not its distance from the zero point

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def decode(self, levels: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None = None) -> np.ndarray:
        """As float32, in whole blocks."""
        meanings = self.table or np.arange(1 << self.bits) - (self.middle if zeros is None else 0)
        by_byte = np.array(meanings, np.float32)[unpack(np.arange(256, dtype=np.uint8)[:, None], self.bits)]
        values = by_byte.take(levels, 0).reshape(*scales.shape, self.block)
        if zeros is not None:
            values -= zeros.astype(np.float32)[..., None]
        values *= scales.astype(np.float32)[..., None]
        return values.reshape(len(scales), scales.shape[1] * self.block)


def unpack(data: np.ndarray, bits: int) -> np.ndarray:
    """Each byte of the last axis as its fields, the lowest bits first."""
    fields = np.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
    return fields.reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def pack(fields: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `unpack`."""
    step = 8 // bits
    return functools.reduce(np.bitwise_or, [fields[..., at::step] << at * bits for at in range(step)])
