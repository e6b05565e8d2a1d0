"""A Vulkan GPU as a device."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ggml_py.backends.binding import Binding
from ggml_py.backends.executor import Commands, Executor, RunnableTarget
from ggml_py.backends.ggml.gpu_commands import GraphCommands
from ggml_py.backends.ggml.kernels import Operator
from ggml_py.backends.host_memory import ResultPool
from ggml_py.backends.memory import Allocation, AnyArray, Arena, DeviceArray, DevicePool
from ggml_py.backends.vulkan import (
    attention_lowering,
    conv_lowering,
    matmul_lowering,
    passes,
    scan_lowering,
    simple_lowering,
)
from ggml_py.backends.vulkan.arithmetic import arithmetic_in
from ggml_py.backends.vulkan.commands import Recorded
from ggml_py.backends.vulkan.device import Gpu, gpu_for
from ggml_py.backends.vulkan.kernel import Limits
from ggml_py.backends.vulkan.linear_attention import LARGEST_KEY
from ggml_py.backends.vulkan.loops import WithLoops
from ggml_py.backends.vulkan.lowering import GpuLowering
from ggml_py.backends.vulkan.registers import Chooser
from ggml_py.backends.vulkan.storage import has_type
from ggml_py.backends.vulkan.stores import Stores
from ggml_py.backends.vulkan.transfers import Copier
from ggml_py.backends.vulkan.uploads import GpuWeights
from ggml_py.compiler.costs import Speeds
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.passes import Pass
from ggml_py.compiler.plan import Dispatch, Loop
from ggml_py.compiler.precision import FLOAT16_ROUNDOFF
from ggml_py.compiler.target import Lowered, PlacedGraph
from ggml_py.compiler.views import Buffer
from ggml_py.core.backend import Backend
from ggml_py.core.device import Device
from ggml_py.ir.node import Node
from ggml_py.ir.reference import Ints

_LONGEST_SORT = 1 << 14


class GpuTarget(RunnableTarget):
    where, overlaps_dispatches, runs_scans = "gpu", True, True

    def __init__(self, device: Device, host_threads: int, limits: Limits | None = None) -> None:
        """`limits` are for kernels that use less of the device than they might."""
        self.gpu, self.host_threads = gpu_for(device), host_threads
        self.limits = limits or self.gpu.limits
        self.pool = DevicePool(self.gpu)
        self.weights = GpuWeights(self.gpu)

    def identity(self) -> Hashable:
        gpu = self.gpu
        return self.limits, gpu.driver, gpu.speeds, gpu.tuning.rank, tuple(gpu.tuning.winners.items())

    def speeds(self) -> Speeds:
        return self.gpu.speeds

    def half_roundoff(self) -> float:
        return FLOAT16_ROUNDOFF

    def can_watch(self, node: Node) -> bool:
        return passes.can_watch(node, self.limits)

    def passes(self, nodes: Sequence[Node], mode: Mode) -> Sequence[Pass]:
        return passes.passes_for(nodes, arithmetic_in(mode), self.limits)

    def declines(self, node: Node) -> str | None:
        if node.op in ("scan", "scan_result"):
            return scan_lowering.why_on_host(node if node.op == "scan" else node.inputs[0], self.declines)
        if odd := [each.dtype for each in (node, *node.inputs) if not has_type(each.dtype)]:
            return f"the GPU's kernels have no {odd[0]}"
        if node.op in ("matmul", "conv") and node.dtype.itemsize != 4:
            return f"the GPU's matmuls have no {node.dtype}"
        if node.op == "linear_attention" and node.inputs[1].shape[-1] > LARGEST_KEY:
            return f"the GPU's linear attention has keys of at most {LARGEST_KEY}"
        if node.op == "expert_matmul" and node.inputs[1].shape[1] % 8:
            return "the GPU's experts have rows that are multiples of 8"
        if node.op == "argsort" and node.shape[-1] > _LONGEST_SORT:
            return f"the GPU sorts rows of at most {_LONGEST_SORT}"
        if (
            node.op == "scatter"
            and node.attrs["kind"] != "replace"
            and node.size * node.inputs[1].size > simple_lowering.LARGEST_SEARCH
        ):
            return "too many updates to combine in order on the GPU"
        return None

    def lower(self, graph: PlacedGraph) -> Lowered:
        rules = (
            *simple_lowering.RULES,
            *matmul_lowering.RULES,
            *conv_lowering.RULES,
            *attention_lowering.RULES,
            *scan_lowering.RULES,
        )
        chooser = Chooser(self.limits, self.gpu.tuning)
        while True:
            lowered = GpuLowering(graph, self.limits, rules, self.gpu.pipeline, chooser).lower()
            if not chooser.rejects_any(self.gpu.spills):
                return lowered

    def executor(self) -> Executor:
        return _GpuExecutor(self)

    def can_hold(self, array: AnyArray) -> bool:
        return has_type(array.dtype)

    def put(self, array: np.ndarray) -> AnyArray:
        if not self.can_hold(array):
            return np.array(array)
        result = self.pool.empty(array.shape, array.dtype)
        self.gpu.write(result.allocation, array)
        return result


def arenas_on(gpu: Gpu) -> dict[str, Arena]:
    return {"arena": Arena(gpu.allocate, gpu.buffer_bytes), "mapped": Arena(gpu.allocate_mapped, gpu.buffer_bytes)}


class _CommandMaker:
    """One execution context's ggml back end, which is started only if something runs on the GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._backend: Backend | None = None

    def __call__(self, dispatches: Sequence[Dispatch], binding: Binding) -> Commands:
        self._backend = self._backend or Backend(self._gpu.device)
        if isinstance(dispatches[0].kernel, Operator):
            return GraphCommands(self._backend, dispatches, binding)
        if any(type(each.kernel) is Loop for each in dispatches):
            return WithLoops(self._gpu, self._backend, dispatches, binding)
        return Recorded(self._gpu, self._backend, dispatches, binding)


class _GpuExecutor(Executor):
    def __init__(self, target: GpuTarget) -> None:
        self._target, self._gpu = target, target.gpu
        self.arenas = arenas_on(self._gpu)
        self.results = ResultPool()
        self._copier = Copier(target.host_threads)
        self._commands = _CommandMaker(self._gpu)
        self._stores = Stores(target.pool, target.limits, self._commands)

    def weights(self, buffer: Buffer) -> Allocation:
        assert buffer.weights
        return self._target.weights.get(buffer.weights)

    def commands(self, dispatches: Sequence[Dispatch], binding: Binding) -> Commands:
        with self._target.weights.uploading():
            return self._commands(dispatches, binding)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        return self._target.pool.empty(shape, dtype)

    def copy(self, target: np.ndarray, source: np.ndarray) -> np.ndarray:
        return self._copier(target, source)

    def attach(self, binding: Binding, buffers: tuple[int, ...], values: list[Any]) -> list[AnyArray]:
        arrays = self._here(values)
        if any(each.store for each in arrays):
            arrays = self._stores.without_gaps(arrays)
        binding.attach_all(buffers, [each.allocation.place for each in arrays])
        return list(arrays)

    def extend(
        self, binding: Binding, buffers: tuple[int, ...], starts: list[Any], shape: Ints, room: Ints
    ) -> list[AnyArray]:
        arrays = self._stores.extended(self._here(starts), shape, room)
        binding.attach_all(buffers, [each.allocation.place for each in arrays])
        return list(arrays)

    def _here(self, values: list[Any]) -> list[Any]:
        gpu, put = self._gpu, self._target.put
        return [
            each if type(each) is DeviceArray and each.pool.device is gpu else put(np.asarray(each)) for each in values
        ]
