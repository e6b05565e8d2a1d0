"""The CPU as a program's device. Arguments, results and weights are numpy arrays, used where they lie."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ggml_py.core.backend import Backend
from ggml_py.errors import OutOfMemory
from ggml_py.plan.binding import Binding
from ggml_py.plan.cpu import rules
from ggml_py.plan.cpu.lowering import CpuLowering
from ggml_py.plan.memory import ALIGNMENT, Allocation, Arena, Tensor, aligned
from ggml_py.plan.placement import Placement
from ggml_py.plan.rewriting import Rule
from ggml_py.plan.target import Arithmetic, Target
from ggml_py.plan.weights import Weights
from ggml_py.raw import checked
from ggml_py.trace.node import Node


def _holding(array: np.ndarray, address: int) -> Allocation:
    return Allocation(array, array.nbytes, 0, address, address)


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise OutOfMemory(f"there is no room for an array of shape {list(shape)} and type {dtype}") from error


def _allocate(nbytes: int) -> Allocation:
    memory = _empty((nbytes + ALIGNMENT,), np.dtype(np.uint8))
    return _holding(memory[:nbytes], aligned(memory.ctypes.data))


class CpuTarget(Target):
    where = "cpu"

    def __init__(self, backend: Backend) -> None:
        self._backend, self.threads = backend, backend.threads
        self.arenas = {"arena": Arena(_allocate)}
        self._weights = Weights(lambda array: (_holding(array, array.ctypes.data), 0), shares_host_memory=True)

    def rules(self, nodes: Sequence[Node], arithmetic: Arithmetic) -> Sequence[Rule]:
        return rules.RULES

    def declines(self, node: Node) -> str | None:
        if node.op == "host":
            return "it is written in numpy"
        odd = [each.dtype for each in (node, *node.inputs) if each.dtype.kind in "OSUT"]
        return f"ggml has no {odd[0]}" if odd else None

    def lowering(
        self,
        nodes: Sequence[Node],
        placement: Placement,
        kept: Collection[Node],
        arithmetic: Arithmetic,
    ) -> CpuLowering:
        return CpuLowering(self._weights, nodes, placement, kept)

    def launcher(self, graph: Any, binding: Binding) -> Callable[[], object]:
        return functools.partial(checked.ggml_backend_graph_compute, self._backend.handle, graph)

    def attach(self, binding: Binding, buffer: int, value: Tensor) -> Tensor:
        array = np.asarray(value, order="C")
        array = array if array.flags.aligned else array.copy()
        binding.attach_array(buffer, array)
        return array

    empty = staticmethod(_empty)
