"""How much a plan leaves to chance. A run that meets a value which its mode cannot carry is repeated in a safer one."""

import enum


class Mode(enum.IntEnum):
    HALF = 0  # 16-bit operands where accuracy allows: precision="fast"
    FULL = 1  # float32's accuracy, by kernels that cannot carry every value and notice when they meet one
    SAFE = 2  # float32 and no such kernels; the operands of quantised matmuls are scaled into range
    DEQUANTIZED = 3  # the same, and quantised weights that need it are decoded to float32


class Retry(Exception):
    """The run's results are not to be used."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
