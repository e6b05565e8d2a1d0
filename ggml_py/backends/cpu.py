"""The CPU as a device. Arguments, results and weights are numpy arrays, used where they lie."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ggml_py.backends import host_memory
from ggml_py.backends.binding import Binding
from ggml_py.backends.cpu_commands import CpuCommands, GgmlThreads
from ggml_py.backends.executor import Executor, RunnableTarget
from ggml_py.backends.ggml import passes
from ggml_py.backends.ggml.lowering import CpuLowering
from ggml_py.backends.ggml.quantized import Interleaved
from ggml_py.backends.ggml.repacking import interleaved
from ggml_py.backends.growing import extended
from ggml_py.backends.memory import Allocation, AnyArray, Arena
from ggml_py.backends.onednn.cache import PrimitiveCache
from ggml_py.backends.onednn.engine import Engine
from ggml_py.backends.onednn.library import find_library
from ggml_py.backends.onednn.lowering import OneDnnLowering
from ggml_py.backends.onednn.openmp import FullTeams
from ggml_py.backends.onednn.packing import LayoutsInUse
from ggml_py.backends.weights import WeightStore
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.passes import Pass
from ggml_py.compiler.plan import Dispatch
from ggml_py.compiler.precision import BFLOAT16_ROUNDOFF
from ggml_py.compiler.target import Lowered, PlacedGraph
from ggml_py.compiler.views import Buffer
from ggml_py.core.backend import Backend
from ggml_py.core.weight_memory import Slabs, let_go_of_pages
from ggml_py.ir.constants import keep_as_view, row_major
from ggml_py.ir.node import Node
from ggml_py.ir.reference import Ints
from ggml_py.ir.values import constant_value


class CpuTarget(RunnableTarget):
    where, overlaps_dispatches = "cpu", False

    def __init__(self, threads: int | None, *, uses_onednn: bool = True) -> None:
        self.threads, self.library = Backend("cpu", threads=threads).threads, find_library() if uses_onednn else None
        self._store, self._layouts, self._slabs = WeightStore(), LayoutsInUse(), Slabs()
        self._primitives: dict[int, PrimitiveCache] = {}  # by their number of threads

    def usable_threads(self) -> int:
        """Those that OpenMP will grant this caller. A plan serves only callers with the same number."""
        return min(self.threads, self.library.openmp.most_threads()) if self.library else self.threads

    def identity(self) -> Hashable:
        return self.library and self.library.identity

    def half_roundoff(self) -> float | None:
        return BFLOAT16_ROUNDOFF if self.library and self.library.has_bfloat16 else None

    def weight_passes(self, mode: Mode) -> Sequence[Pass]:
        return passes.weight_passes(mode, self.library)

    def passes(self, nodes: Sequence[Node], mode: Mode) -> Sequence[Pass]:
        return passes.passes_for(passes.largest_byte_weight(self.library) if self.library else None)

    def declines(self, node: Node) -> str | None:
        odd = [each.dtype for each in (node, *node.inputs) if each.dtype.kind in "OSUT"]
        return f"ggml has no {odd[0]}" if odd else None

    def lower(self, graph: PlacedGraph) -> Lowered:
        with self.running():
            primitives = self.primitives(self.threads)
            return (OneDnnLowering(graph, primitives, self._store) if primitives else CpuLowering(graph)).lower()

    def executor(self, most_threads: int | None = None) -> Executor:
        """A plan runs on fewer threads than it was made for, too."""
        return _CpuExecutor(self, min(self.threads, most_threads or self.threads))

    def running(self) -> AbstractContextManager[object]:
        return FullTeams(self.library.openmp) if self.library else nullcontext()

    def primitives(self, most_threads: int) -> PrimitiveCache | None:
        threads = min(self.usable_threads(), most_threads)
        if self.library and threads not in self._primitives:
            self._primitives[threads] = PrimitiveCache(self.library, threads, self._store, self._layouts)
        return self._primitives.get(threads)

    def weights(self, buffer: Buffer) -> Allocation:
        node, layout = buffer.weights, buffer.layout
        assert node
        if isinstance(layout, Interleaved):
            return self._store.get(node, layout, lambda _: self._for_ggml(node, layout))
        return self._store.get(node, None, _in_place)

    def _for_ggml(self, weights: Node, layout: Interleaved) -> Allocation:
        """A copy lies in the slabs, whose huge pages are read faster."""
        if allocation := interleaved(weights, layout, self._slabs):
            return allocation
        if weights.op == "host":
            return host_memory.holding(self._slabs.copy(constant_value(weights)))
        return _in_place(weights)


def _in_place(weights: Node) -> Allocation:
    original = constant_value(weights)
    if (value := row_major(original)) is not original:
        let_go_of_pages(original)
    keep_as_view(weights, value)
    return host_memory.holding(value)


class _CpuExecutor(Executor):
    def __init__(self, target: CpuTarget, threads: int) -> None:
        self._target, self._threads, self._ggml = target, threads, GgmlThreads(threads)
        self.arenas = {"arena": Arena(host_memory.allocate), "mapped": Arena(host_memory.allocate)}
        self.results = host_memory.ResultPool()
        self._engines: dict[PrimitiveCache, Engine] = {}

    def weights(self, buffer: Buffer) -> Allocation:
        return self._target.weights(buffer)

    def commands(self, dispatches: Sequence[Dispatch], binding: Binding) -> CpuCommands:
        if (primitives := self._target.primitives(self._threads)) and primitives not in self._engines:
            self._engines[primitives] = Engine(primitives)
        engine = self._engines[primitives] if primitives else None
        with engine.compiling_ahead() if engine else nullcontext():
            return CpuCommands(dispatches, binding, self._ggml, engine)

    def running(self) -> AbstractContextManager[object]:
        return self._target.running()

    def attach(self, binding: Binding, buffers: tuple[int, ...], values: list[Any]) -> list[AnyArray]:
        arrays: list[AnyArray] = []
        for buffer, value in zip(buffers, values):
            array = np.asarray(value, order="C")
            array = array if array.flags.aligned else array.copy()
            binding.attach_address(buffer, array.__array_interface__["data"][0])
            arrays.append(array)
        return arrays

    def extend(
        self, binding: Binding, buffers: tuple[int, ...], starts: list[Any], shape: Ints, room: Ints
    ) -> list[AnyArray]:
        arrays: list[AnyArray] = []
        for buffer, start in zip(buffers, starts):
            array, address = extended(np.asarray(start), shape, room)
            binding.attach_address(buffer, address)
            arrays.append(array)
        return arrays

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return self.results.empty(shape, dtype)
