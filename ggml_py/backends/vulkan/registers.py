"""Keeping kernels within a device's registers. One that spills them to memory can be many times slower."""

import re
from collections.abc import Callable, Sequence

from ggml_py.backends.vulkan.kernel import Limits
from ggml_py.backends.vulkan.tuning import Candidate, Choice, Tuning
from ggml_py.ir.node import Node

_INTEL, _NVIDIA = 0x8086, 0x10DE
# As Mesa's drivers and AMD's own name them. AMD's spilled scalar registers go to vector ones, which costs little.
_SPILLS = re.compile(
    r"^(?:Spills|Spill count|Spilled VGPRs|Spills to memory|scratchMemUsageInBytes): (\d+)$", re.M | re.I
)


def registers_of(vendor: int) -> int:
    """Of 32 bits for each thread, in the narrowest subgroups. Vulkan does not tell. All tiles were timed on NVIDIA."""
    return {_INTEL: 128, _NVIDIA: 1 << 16}.get(vendor, 256)


def spills_in(statistics: str) -> int | None:
    """None if the driver does not say."""
    counts = _SPILLS.findall(statistics)
    return sum(map(int, counts)) if counts else None


class Chooser:
    """The choices for one graph. After a kernel has spilled, lowering the graph again gives it a smaller one."""

    def __init__(self, limits: Limits, tuning: Tuning) -> None:
        self._limits, self._tuning = limits, tuning
        self._budgets: dict[Node, int] = {}
        self._reducible: dict[Node, int] = {}  # the registers of each choice that has a smaller alternative
        self._shaders: dict[Node, tuple[str, bytes]] = {}

    def choose(self, node: Node, problem: str, candidates: Sequence[Candidate]) -> tuple[Candidate, Choice]:
        """`candidates` begin with the best guess."""
        needs = {each: each.registers(self._limits.subgroup_size) for each in candidates}
        fewest = min(needs.values())
        budget = max(self._budgets.get(node, self._limits.registers), fewest)
        chosen = self._tuning.preferred(problem, [each for each in candidates if needs[each] <= budget])
        if needs[chosen] > fewest:
            self._reducible[node] = needs[chosen]
        return chosen, Choice(problem, repr(chosen))

    def note(self, node: Node, label: str, spirv: bytes) -> None:
        """The first shader of a node is the one that was chosen."""
        self._shaders.setdefault(node, (label, spirv))

    def rejects_any(self, spills: Callable[[str, bytes], int]) -> bool:
        spilling = {node: needs - 1 for node, needs in self._reducible.items() if spills(*self._shaders[node])}
        self._budgets |= spilling
        self._reducible, self._shaders = {}, {}
        return bool(spilling)
