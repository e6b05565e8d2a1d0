"""What a run computes beside its results, to know that the operands of its quantised products were in range."""

from typing import NamedTuple

import numpy as np

from ggml_py.ir.node import Node

QUIET = 2.0**-4  # below it, the block's scale may keep fewer than 8 bits in float16


class RangeCheck(NamedTuple):
    sums: Node  # of each block's absolute values, for one operand after another
    solid: np.ndarray  # [operands, 1, blocks]
    highest: float

    def is_in_range(self, sums: np.ndarray) -> bool:
        """What quiet blocks lose does not show if the solid ones alone lift their row's mean above quiet."""
        if not sums.max(initial=0) <= self.highest:
            return False
        if sums.min(initial=QUIET) >= QUIET:
            return True
        sums = sums.reshape(len(self.solid), -1, self.solid.shape[-1])
        is_faint = np.where(self.solid, sums, 0).mean(-1) < QUIET
        doubtful = sums[is_faint]
        return not ((doubtful > 0) & (doubtful < QUIET)).any()
