"""Running one known answer on a device, and timing it."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from ggml_py.backends.executor import RunnableTarget
from ggml_py.backends.timing import seconds_for
from ggml_py.compiler.modes import Retry
from ggml_py.compiler.passes import PassRunner
from ggml_py.compiler.pipeline import Options, compile_plan
from ggml_py.ir.node import Result, Trace, ancestors, emit
from ggml_py.ir.values import Computation
from ggml_py.runtime.explanation import Explanation
from ggml_py.runtime.known_answers import Case
from ggml_py.runtime.program import Program


class Times(NamedTuple):
    """In seconds."""

    kernels: float  # without those that only copy
    run: float


class Trial:
    """Making one starts the driver's compiler, so make them all before running any."""

    def __init__(self, case: Case, target: RunnableTarget) -> None:
        self.case, self._target = case, target
        with Trace(case.arguments).recording() as trace:
            inputs = [emit("input", (), x.shape, x.dtype, position=at) for at, x in enumerate(case.arguments)]
            self._result, options = case.graph(*inputs), Options(PassRunner(frozenset(), False), False)
            self._plan = compile_plan(trace, [Result(self._result)], case.mode, (), lambda _: target, options)

    def run(self) -> tuple[float, Times | None]:
        """The largest error, as a share of the largest value. A right answer is timed, if its case shows a speed."""
        arguments, symbols = self.case.arguments, list(self._plan.hints)
        expected = Computation(ancestors([self._result]))(symbols, arguments).astype(np.float32)
        program = Program(self._plan, self._target.executor(), symbols, nullcontext())
        try:
            (actual,) = program.run(arguments, symbols, None)
        except Retry:  # no case holds a value that its arithmetic cannot carry
            return math.inf, None
        error = float(np.nan_to_num(np.abs(actual - expected).max() / np.abs(expected).max(), nan=math.inf))
        if error > self.case.tolerance or not self.case.times:
            return error, None
        program.run(arguments, symbols, steps := Explanation())
        kernels = sum(step.seconds for step in steps if not step.what.startswith("copy"))
        return error, Times(kernels, seconds_for(lambda: program.run(arguments, symbols, None)))
