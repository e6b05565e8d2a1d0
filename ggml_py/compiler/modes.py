"""The kinds of arithmetic in which a plan may run."""

from typing import Literal

# How much a program leaves to chance. "half": 16-bit operands. "split": on a GPU each float32 as two float16 parts;
# on the CPU float32, with kernels that may lose a NaN. "plain": float32 and no such kernels. "decoded": the same, and
# narrow weights that need it are decoded to float32. All but the last notice a value that they cannot carry, and the
# run is then repeated with the next.
Arithmetic = Literal["half", "split", "plain", "decoded"]
SAFER: dict[Arithmetic, Arithmetic] = {"half": "split", "split": "plain", "plain": "decoded"}
