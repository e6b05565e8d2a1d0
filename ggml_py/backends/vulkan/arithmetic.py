"""How a GPU's matmuls compute."""

from typing import Literal

from ggml_py.compiler.modes import Mode

# With float16 operands; with each float32 as two float16 parts; in float32; or with both operands as 8-bit integers.
Arithmetic = Literal["half", "split", "plain", "bytes"]
ON_MATRICES = ("half", "split")


def arithmetic_in(mode: Mode) -> Arithmetic:
    if mode == Mode.HALF:
        return "half"
    return "split" if mode == Mode.FULL else "plain"
