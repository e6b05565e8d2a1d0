"""Whether a trace is worth a trip to the GPU."""

from collections.abc import Sequence

from ggml_py.ir.node import Node
from ggml_py.ir.primitives import MOVEMENT, PRIMITIVES
from ggml_py.ir.sizes import Dim

# Round figures, in picoseconds. Near the break-even point either choice is about as good.
_CPU_MULTIPLY_ADD = 40  # on one core
_CPU_ELEMENT = 300
_CPU_STEP = 3_000_000
_GPU_STEP = 3_000_000
_GPU_RUN = 100_000_000
_GPU_TRANSFERRED_ELEMENT = 600
_USEFUL_THREADS = 4  # small work gains little from more


def multiply_adds(node: Node) -> Dim:
    cost = PRIMITIVES[node.op].multiply_adds
    return cost(node.shape, *(source.shape for source in node.inputs)) if cost else 0


def gains_from_gpu(nodes: Sequence[Node], threads: int) -> bool:
    """The comparison leaves a guard, so a model may run small inputs on one device and large ones on the other."""
    cpu: Dim = 0
    gpu: Dim = _GPU_RUN
    for node in nodes:
        if node.op == "input":
            gpu += node.size * _GPU_TRANSFERRED_ELEMENT
        elif not node.is_constant and node.op not in MOVEMENT:
            touched = node.size + sum(source.size for source in node.inputs if source.is_constant and node.op != "take")
            cpu += multiply_adds(node) * (_CPU_MULTIPLY_ADD // min(threads, _USEFUL_THREADS))
            cpu += touched * _CPU_ELEMENT + _CPU_STEP
            gpu += _GPU_STEP
    return cpu > gpu
