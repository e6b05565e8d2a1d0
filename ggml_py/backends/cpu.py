"""The CPU as a program's device. Arguments, results and weights are numpy arrays, used where they lie."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ggml_py.backends import calls, host_memory
from ggml_py.backends.binding import Binding
from ggml_py.backends.ggml import rules
from ggml_py.backends.ggml.lowering import CpuLowering
from ggml_py.backends.ggml.repacking import Repacker
from ggml_py.backends.memory import Arena, Tensor
from ggml_py.backends.onednn.library import find_library
from ggml_py.backends.onednn.lowering import OneDnnLowering
from ggml_py.backends.onednn.makers import Makers, Recent
from ggml_py.backends.onednn.openmp import FullTeams
from ggml_py.backends.onednn.packing import Packer
from ggml_py.backends.onednn.primitives import Engine
from ggml_py.backends.target import Launch, Target
from ggml_py.backends.weights import Weights
from ggml_py.compiler.modes import Arithmetic
from ggml_py.compiler.plan import Plan
from ggml_py.compiler.precision import BFLOAT16_ROUNDOFF
from ggml_py.compiler.rewriting import Rule
from ggml_py.compiler.steps import Step
from ggml_py.core.backend import Backend
from ggml_py.ir.node import Node

_WORK_FOR_THREADS = 1 << 17  # elements that a graph touches: with fewer, waking threads takes longer than the work
_WORK_FOR_BARRIER = 1 << 11  # and this many more for each node


class SharedCpu:
    """The weights, in each of their forms, that all of a runtime's execution contexts read."""

    def __init__(self, backend: Backend) -> None:
        self.threads, self.library = backend.threads, find_library()
        self.weights = Weights(lambda array: (host_memory.holding(array), 0), shares_host_memory=True)
        self.repacker = Repacker(backend)
        self.packers: dict[int, Packer] = {}  # by their number of threads

    def usable_threads(self) -> int:
        """Those that OpenMP will grant this caller. A program serves only callers with the same number."""
        return min(self.threads, self.library.openmp.most_threads()) if self.library else self.threads


class CpuTarget(Target):
    where = "cpu"

    def __init__(self, shared: SharedCpu) -> None:
        self._shared, self._library = shared, shared.library
        self._backend, self._one_thread = Backend("cpu", threads=shared.threads), Backend("cpu", threads=1)
        self.arenas = {"arena": Arena(host_memory.allocate), "mapped": Arena(host_memory.allocate)}
        self._engines: dict[int, Engine] = {}  # by their number of threads
        self._recent = Recent()

    def half_roundoff(self) -> float | None:
        return BFLOAT16_ROUNDOFF if self._library and self._library.has_bfloat16 else None

    def rules(self, nodes: Sequence[Node], arithmetic: Arithmetic) -> Sequence[Rule]:
        return rules.rules_for(self._library)

    def declines(self, node: Node) -> str | None:
        if node.op == "host":
            return "it is written in numpy"
        odd = [each.dtype for each in (node, *node.inputs) if each.dtype.kind in "OSUT"]
        return f"ggml has no {odd[0]}" if odd else None

    def lowering(self, plan: Plan) -> CpuLowering:
        shared, threads = self._shared, self._shared.usable_threads()
        if not self._library:
            return CpuLowering(shared.repacker, shared.weights, plan)
        if threads not in shared.packers:
            shared.packers[threads] = Packer(Engine(self._library, threads))
        if threads not in self._engines:
            self._engines[threads] = Engine(self._library, threads)
        makers = Makers(self._engines[threads], shared.packers[threads], self._recent)
        return OneDnnLowering(makers, shared.repacker, shared.weights, plan)

    def launcher(self, graph: Any, binding: Binding, steps: Sequence[Step]) -> Launch:
        touched = sum(view.size for step in steps for view in (*step.reads, step.write))
        spare = touched - len(steps) * _WORK_FOR_BARRIER - _WORK_FOR_THREADS
        alone, team = (calls.computing(backend, graph) for backend in (self._one_thread, self._backend))
        return calls.Choice(lambda: team if binding.evaluate(spare) > 0 else alone)

    merged = staticmethod(calls.merged)

    def running(self) -> AbstractContextManager[object]:
        return FullTeams(self._library.openmp) if self._library else super().running()

    def attach(self, binding: Binding, buffer: int, value: Tensor) -> Tensor:
        array = np.asarray(value, order="C")
        array = array if array.flags.aligned else array.copy()
        binding.attach_address(buffer, array.__array_interface__["data"][0])
        return array

    empty = staticmethod(host_memory.empty)
