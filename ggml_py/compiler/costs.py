"""How fast a GPU is, and whether a trace is worth a trip to it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ggml_py.compiler.modes import Mode
from ggml_py.ir import scans
from ggml_py.ir.node import Node
from ggml_py.ir.primitives import MOVEMENT, PRIMITIVES
from ggml_py.ir.sizes import Dim, hint, total

# Round figures, in seconds. Near the break-even point either choice is about as good.
_CPU_ELEMENT = 300e-12
_CPU_STEP = 3e-6
_GPU_RUN = 40e-6  # in Python, beside the submission
_USEFUL_THREADS = 4  # small work gains little from more
_WORK_FOR_ALL_THREADS = 1 << 24  # multiply-adds
_TICK = 1e-15  # sizes have whole factors, so times are counted in these


class Speeds(NamedTuple):
    """The seconds that one of each takes on a GPU."""

    submission: float
    dispatch: float
    memory: float  # a byte
    transfer: float  # a byte, from the host
    plain: float  # a multiply-add in each arithmetic
    half: float
    split: float
    cpu: float  # and in float32 on one of the host's cores

    def by_kind(self) -> dict[str, float]:
        """Of a kernel's work."""
        return {"memory": self.memory, "plain": self.plain, "bytes": self.plain, "half": self.half, "split": self.split}


def assumed_speeds(cores: int) -> Speeds:
    """For a GPU that has not been timed."""
    plain = 1 / (64e9 * cores)
    return Speeds(60e-6, 3e-6, 1 / (10e9 * cores), 150e-12, plain, plain / 4, plain / 2, 40e-12)


def multiply_adds(node: Node) -> Dim:
    cost = PRIMITIVES[node.op].multiply_adds
    return cost(node.shape, *(source.shape for source in node.inputs)) if cost else 0


def gains_from_gpu(nodes: Sequence[Node], threads: int, speeds: Speeds, mode: Mode) -> bool:
    """The comparison leaves a guard, so a model may run small inputs on one device and large ones on the other."""
    on_gpu = min(speeds.plain, {Mode.HALF: speeds.half, Mode.FULL: speeds.split}.get(mode, speeds.plain))

    def gains_in(nodes: Sequence[Node], times: Dim) -> Iterator[tuple[Dim, float]]:
        """So many times so many seconds."""
        for node in nodes:
            if node.op == "input":
                yield node.size, -speeds.transfer * node.dtype.itemsize
            elif node.op == "scan":
                yield from gains_in(scans.step_of(node).parts()[0], times * scans.length_of(node))
            elif not node.is_constant and node.op not in MOVEMENT:
                work = multiply_adds(node)
                cores = threads if hint(work) >= _WORK_FOR_ALL_THREADS else min(threads, _USEFUL_THREADS)
                weights = sum(source.size for source in node.inputs if source.is_constant and node.op != "take")
                yield times * work, speeds.cpu / cores - on_gpu
                yield times * (node.size + weights), _CPU_ELEMENT - speeds.memory * node.dtype.itemsize
                yield times, _CPU_STEP - speeds.dispatch

    gains = [(1, -_GPU_RUN - speeds.submission), *gains_in(nodes, 1)]
    return total(count * round(seconds / _TICK) for count, seconds in gains) > 0
