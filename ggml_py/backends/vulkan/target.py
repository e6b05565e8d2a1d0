"""A Vulkan GPU as a program's device."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np

from ggml_py.backends.binding import Binding
from ggml_py.backends.memory import Allocation, Arena, DeviceArray, DevicePool, Tensor, aligned
from ggml_py.backends.target import Target
from ggml_py.backends.vulkan import matmul_lowering, rules, simple_lowering
from ggml_py.backends.vulkan.device import gpu_for
from ggml_py.backends.vulkan.lowering import GpuLowering
from ggml_py.backends.vulkan.storage import has_type
from ggml_py.backends.vulkan.transfers import Copier
from ggml_py.backends.weights import Weights
from ggml_py.compiler.modes import Arithmetic
from ggml_py.compiler.plan import Plan
from ggml_py.compiler.precision import FLOAT16_ROUNDOFF
from ggml_py.compiler.rewriting import Rule
from ggml_py.compiler.steps import Step
from ggml_py.core.backend import Backend
from ggml_py.core.device import Device
from ggml_py.ir.node import Node
from ggml_py.raw import checked

_SLAB = 1 << 20  # bytes: small weights share allocations, of which a device has only so many
MOST_RECORDINGS = 64  # a back end holds several open files on NVIDIA's driver
_LONGEST_SORT = 1 << 14


class SharedGpu:
    """The memory that outlasts a run, and so serves all of a runtime's execution contexts."""

    def __init__(self, device: Device) -> None:
        self.gpu = gpu_for(device)
        self.pool = DevicePool(self.gpu)
        self.weights = Weights(_Slabs(self.gpu).store, shares_host_memory=False)

    def put(self, array: np.ndarray) -> Tensor:
        if not has_type(array.dtype):
            return np.array(array)
        result = self.pool.empty(array.shape, array.dtype)
        self.gpu.write(result.allocation, array)
        return result


class GpuTarget(Target):
    where = "gpu"

    def __init__(self, shared: SharedGpu, threads: int) -> None:
        self._shared, self._gpu = shared, shared.gpu
        self.arenas = {"arena": Arena(self._gpu.allocate), "mapped": Arena(self._gpu.allocate_mapped)}
        self._copier = Copier(threads)
        self._recordings: WeakSet[_Recording] = WeakSet()  # those that have a back end

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        return self._shared.pool.empty(shape, dtype)

    def copy(self, target: np.ndarray, source: np.ndarray) -> np.ndarray:
        return self._copier(target, source)

    def half_roundoff(self) -> float:
        return FLOAT16_ROUNDOFF

    def rules(self, nodes: Sequence[Node], arithmetic: Arithmetic) -> Sequence[Rule]:
        return rules.rules_for(nodes, arithmetic, self._gpu.limits)

    def declines(self, node: Node) -> str | None:
        if node.op == "host":
            return "it is written in numpy"
        if odd := [each.dtype for each in (node, *node.inputs) if not has_type(each.dtype)]:
            return f"the GPU's kernels have no {odd[0]}"
        if node.op in ("matmul", "conv") and node.dtype.itemsize != 4:
            return f"the GPU's products have no {node.dtype}"
        if node.op == "argsort" and node.shape[-1] > _LONGEST_SORT:
            return f"the GPU sorts rows of at most {_LONGEST_SORT}"
        if (
            node.op == "scatter"
            and node.attrs["kind"] != "replace"
            and node.size * node.inputs[1].size > simple_lowering.LARGEST_SEARCH
        ):
            return "too many updates to combine in order on the GPU"
        return None

    def lowering(self, plan: Plan) -> GpuLowering:
        steps = (*simple_lowering.STEPS, *matmul_lowering.STEPS)
        return GpuLowering(self._gpu, self._shared.weights, plan, steps)

    def launcher(self, graph: Any, binding: Binding, steps: Sequence[Step]) -> Callable[[], object]:
        return _Recording(self._gpu.device, self._recordings, graph, binding)

    def attach(self, binding: Binding, buffer: int, value: Tensor) -> Tensor:
        is_here = isinstance(value, DeviceArray) and value.is_on(self._gpu)
        here = value if is_here else self._shared.put(np.asarray(value))
        assert isinstance(here, DeviceArray)
        binding.attach(buffer, here.allocation)
        return here


class _Slabs:
    def __init__(self, gpu: Any) -> None:
        self._gpu, self._used = gpu, _SLAB

    def store(self, array: np.ndarray) -> tuple[Allocation, int]:
        if array.nbytes > _SLAB // 4:
            allocation, start = self._gpu.allocate(array.nbytes), 0
        else:
            if self._used + array.nbytes >= _SLAB:
                self._slab, self._used = self._gpu.allocate(_SLAB), 0
            allocation, start = self._slab, self._used
            self._used += aligned(array.nbytes)
        self._gpu.write(allocation, array, start)
        return allocation, start


class _Recording:
    """A graph with a back end of its own, which keeps its commands for as long as nothing moves."""

    _turns = itertools.count()

    def __init__(self, device: Device, holders: "WeakSet[_Recording]", graph: Any, binding: Binding) -> None:
        self._device, self._holders, self._graph, self._binding = device, holders, graph, binding
        self._backend: Backend | None = None
        self._version, self._last_turn = -1, 0

    def __call__(self) -> None:
        handle, version = (self._backend or self._take_backend()).handle, self._version
        self._version, self._last_turn = -1, next(self._turns)
        if version != self._binding.version or not checked.ggml_backend_vk_graph_replay(handle):
            checked.ggml_backend_vk_graph_record(handle, self._graph)
        self._version = self._binding.version

    def _take_backend(self) -> Backend:
        """A new one, or that of the recording that has waited longest."""
        backend = None
        if len(holders := list(self._holders)) >= MOST_RECORDINGS:
            oldest = min(holders, key=lambda each: each._last_turn)
            self._holders.remove(oldest)
            backend, oldest._backend = oldest._backend, None
        self._version, self._backend = -1, backend or Backend(self._device)
        self._holders.add(self)
        return self._backend
