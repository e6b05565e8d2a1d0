"""A Vulkan GPU that runs only ggml's own operators, in float32."""

import math
from collections.abc import Hashable, Sequence

from ggml_py.backends.ggml.gpu_lowering import VulkanLowering
from ggml_py.backends.ggml.gpu_passes import FLOATS, PASSES, why_on_host
from ggml_py.backends.memory import AnyArray
from ggml_py.backends.vulkan.target import GpuTarget
from ggml_py.compiler.costs import Speeds
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.passes import Pass
from ggml_py.compiler.target import Lowered, PlacedGraph
from ggml_py.core.device import Device
from ggml_py.ir.node import Node


class GgmlTarget(GpuTarget):
    fastest_mode, runs_scans = Mode.SAFE, False

    def __init__(self, device: Device, host_threads: int, speeds: Speeds) -> None:
        super().__init__(device, host_threads)
        self._speeds = speeds

    def speeds(self) -> Speeds:
        return self._speeds

    def identity(self) -> Hashable:
        return "ggml", self.gpu.tensor_bytes, self.limits.shares_memory, self._speeds

    def passes(self, nodes: Sequence[Node], mode: Mode) -> Sequence[Pass]:
        return PASSES

    def declines(self, node: Node) -> str | None:
        return why_on_host(node, self.gpu.tensor_bytes)

    def lower(self, graph: PlacedGraph) -> Lowered:
        return VulkanLowering(graph, self.limits.shares_memory, self.gpu.tensor_bytes).lower()

    def can_hold(self, array: AnyArray) -> bool:
        return array.dtype in FLOATS and math.prod(array.shape) * array.dtype.itemsize <= self.gpu.tensor_bytes
