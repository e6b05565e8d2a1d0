"""How a run finds out that its mode could not carry a value, or that a value was wrong. Each raises."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ggml_py.compiler.modes import Mode, Retry
from ggml_py.errors import InvalidArgument, OutOfRange, blamed

QUIET = 2.0**-4  # a block's sum: below it, the block's scale may keep fewer than 8 bits in float16
STATUS_WORDS = 8  # of 64 bits, for one report: the fault, two details, and room that keeps reports aligned alike
_SMALLEST_PEAK = 2.0**-10  # of an argument. Below it, what the layers make of it may underflow float16.


class Fault(enum.IntEnum):
    """A kernel cannot raise. It leaves one of these in the plan's status buffer, and carries on safely."""

    RANGE = 1  # the arithmetic could not carry a value
    INDEX = 2
    DIVISION = 3


def check_status(status: np.ndarray, origins: Sequence[str], mode: Mode) -> None:
    reports = status.reshape(-1, STATUS_WORDS)
    if Fault.RANGE in reports[:, 0]:  # it may have caused the others
        raise Retry(Mode(mode + 1))
    for origin, (fault, index, size, *_) in zip(origins, reports):
        if fault == Fault.INDEX:
            raise blamed(origin, OutOfRange(f"index {index} is out of range for an axis of size {size}"))
        if fault == Fault.DIVISION:
            raise blamed(origin, InvalidArgument("an integer is divided by zero"))


def check_loud_enough(argument: np.ndarray) -> None:
    """For float16. A few elements usually settle it."""
    if (abs(argument.flat[:: argument.size // 16 | 1]) >= _SMALLEST_PEAK).any():
        return
    if 0 < abs(argument).max(initial=0) < _SMALLEST_PEAK:
        raise Retry(Mode.FULL)


class RangeCheck(NamedTuple):
    """Of the operands of quantised matmuls, by the sums of each block's absolute values, one operand after another."""

    solid: np.ndarray  # [operands, 1, blocks]
    quiet: float
    highest: float
    fallback: Mode

    def check(self, sums: np.ndarray) -> None:
        if not self._is_in_range(sums):
            raise Retry(self.fallback)

    def _is_in_range(self, sums: np.ndarray) -> bool:
        """What quiet blocks lose does not show if the solid ones alone lift their row's mean above quiet."""
        if not sums.max(initial=0) <= self.highest:
            return False
        if sums.min(initial=self.quiet) >= self.quiet:
            return True
        sums = sums.reshape(len(self.solid), -1, self.solid.shape[-1])
        is_faint = np.where(self.solid, sums, 0).mean(-1) < self.quiet
        doubtful = sums[is_faint]
        return not ((doubtful > 0) & (doubtful < self.quiet)).any()
