"""Matrices whose rows are quantised in blocks, each with a scale and perhaps a zero point."""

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
        fields = levels[..., None] >> np.arange(0, 8, self.bits, dtype=np.uint8) & (1 << self.bits) - 1
        fields = fields.reshape(*scales.shape, self.block)
        if self.table:
            values = np.array(self.table, np.float32)[fields]
        else:
            values = fields - (np.float32(self.middle) if zeros is None else zeros.astype(np.float32)[..., None])
        values *= scales.astype(np.float32)[..., None]
        return values.reshape(len(scales), -1)
