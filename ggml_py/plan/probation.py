"""bfloat16 has 8 bits, which is too few for one real model in three. So a program that uses it is checked."""

from collections.abc import Sequence

import numpy as np

from ggml_py.plan.memory import Tensor
from ggml_py.plan.program import Program, Result
from ggml_py.plan.runtime import Runtime
from ggml_py.plan.target import SAFER, Arithmetic
from ggml_py.trace.meaning import is_float
from ggml_py.trace.node import Trace

LARGEST_ERROR = 8e-3  # of an output's largest value: what precision="fast" is held to, less a margin
_SPACING = 4  # calls 1, 4, 16 and so on are checked, since the first are often on blank inputs


class OnProbation:
    """Runs the narrow program until a check finds it too far from the wide one, and from then on that."""

    def __init__(self, narrow: Program, wide: Program) -> None:
        self._chosen, self._wide = narrow, wide
        self._calls, self._next_check = 0, 1

    def run(self, arguments: Sequence[Tensor], atoms: list[int]) -> list[Tensor] | None:
        results = self._chosen.run(arguments, atoms)
        self._calls += 1
        if results is None or self._calls < self._next_check or self._chosen is self._wide:
            return results
        if (expected := self._wide.run(arguments, atoms)) is None:
            return None
        if all(map(_is_near, results, expected)):
            self._next_check *= _SPACING
            return results
        self._chosen = self._wide
        return expected


def planned(runtime: Runtime, trace: Trace, results: Sequence[Result], arithmetic: Arithmetic) -> Program | OnProbation:
    program = Program(runtime, trace, results, arithmetic)
    return OnProbation(program, Program(runtime, trace, results, SAFER[arithmetic])) if program.is_narrowed else program


def _is_near(result: Tensor, expected: Tensor) -> bool:
    a, b = np.asarray(result), np.asarray(expected)
    if not is_float(b.dtype):
        return np.array_equal(a, b)
    a, b = a.astype(float), b.astype(float)
    return np.allclose(a, b, 0, LARGEST_ERROR * np.abs(b[np.isfinite(b)]).max(initial=0), equal_nan=True)
