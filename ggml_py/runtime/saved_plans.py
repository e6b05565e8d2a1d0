"""Plans on disk, so that a later process need not trace and compile."""

import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ggml_py import disk_cache
from ggml_py.backends.memory import AnyArray
from ggml_py.collector import paused_collector
from ggml_py.ir.guards import bind
from ggml_py.runtime.plan_cache import MAX_PLANS, CachedPlan, Kinds
from ggml_py.runtime.serialization import Externals, NotData, dumps, loads

FEWEST_STEPS = 8  # a shorter plan is compiled about as fast as it is read
_LIKE_SIZE = 4  # the sizes that were traced choose the kernels, so a saved plan starts only calls this near to them


class SavedPlans(NamedTuple):
    """Those of one function. `identity` is data, which covers all that its traces and their plans depend on.

    A signature has some numbered slots. Each has a small file of guards, which names the file of its plan.
    """

    identity: Any
    externals: Externals
    is_current: Callable[[], bool]  # whether the weights are surely still those of the identity

    @paused_collector()
    def load(
        self, signature: Hashable, kinds: Kinds, arguments: Sequence[AnyArray]
    ) -> tuple[CachedPlan, list[int]] | None:
        elements = _elements([argument.shape for argument in arguments])
        for slot in self._slots(signature, kinds):
            if not (header := disk_cache.read(slot)):
                continue
            traced, guards, name = loads(header, self.externals)
            if traced > _LIKE_SIZE * elements or elements > _LIKE_SIZE * traced:
                continue
            if (symbols := bind(guards, arguments)) is not None and (content := disk_cache.read(name)):
                note, plan = loads(content, self.externals)
                return CachedPlan(kinds, plan, note, is_saved=True), symbols
        return None

    def save(self, signature: Hashable, cached: CachedPlan) -> None:
        plan, cached.is_saved = cached.plan, True
        steps = sum(len(stage.host_steps) + len(stage.dispatches) for stage in plan.stages)
        if steps < FEWEST_STEPS or not (slots := self._slots(signature, cached.kinds)):
            return
        sizes = iter(plan.hints)
        traced = _elements([[next(sizes) for _ in range(ndim)] for _, ndim, _ in cached.kinds.arguments])
        try:
            with paused_collector():
                content = dumps((cached.note, plan), self.externals)
            name = disk_cache.digest(slots[0] + content)
            header = dumps((traced, plan.guards, name), self.externals)
        except NotData:
            return
        if self.is_current():
            disk_cache.write(name, content)
            disk_cache.write(min(slots, key=disk_cache.last_use), header)

    def _slots(self, signature: Hashable, kinds: Kinds) -> list[bytes]:
        try:
            key = disk_cache.digest(dumps((self.identity, signature, kinds, _keeps_denormals()), self.externals))
        except NotData:
            return []
        return [key + bytes([number]) for number in range(MAX_PLANS)]


def _keeps_denormals() -> bool:
    """A thread can be set to take them as zero, and constants are then folded so."""
    return sys.float_info.min / 2 > 0


def _elements(shapes: Sequence[Sequence[int]]) -> int:
    return 1 + sum(map(math.prod, shapes))
