"""How a GPU's matmuls compute."""

from typing import Literal

from ggml_py.compiler.modes import Mode

# With float16 operands; with each float32 as two float16 parts; or in float32.
Arithmetic = Literal["half", "split", "plain"]


def arithmetic_in(mode: Mode) -> Arithmetic:
    if mode == Mode.HALF:
        return "half"
    return "split" if mode == Mode.FULL else "plain"
