"""The plans of one function, in memory. A call finds one by its signature, and then by the plans' guards."""

import functools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ggml_py.backends.memory import AnyArray
from ggml_py.compiler.modes import Mode, Retry
from ggml_py.compiler.plan import Plan
from ggml_py.errors import Error
from ggml_py.ir.guard_checker import GuardChecker
from ggml_py.runtime.backoff import Backoff
from ggml_py.runtime.contexts import ExecutionContext
from ggml_py.runtime.program import Program

MAX_SIGNATURES = 64
MAX_PLANS = 32  # for each of those
MAX_REMEMBERED_CALLS = 512
LARGEST_KEY = 1024  # bytes
_UNSEEN: list[int] = []


class Kinds(NamedTuple):
    """What a plan is made for, beside its signature and its guards."""

    mode: Mode
    threads: int
    arguments: tuple[tuple[np.dtype, int, bool], ...]  # the dtype, the rank, and whether it lies on the GPU


@dataclass(eq=False)
class CachedPlan:
    kinds: Kinds
    plan: Plan
    note: Any  # what the tracer wants back when the plan is reused
    is_saved: bool = False  # or need not be
    has_run: bool = False
    programs: dict[ExecutionContext, Program] = field(default_factory=dict)
    _calls: dict[tuple[Any, ...], list[int] | None] = field(default_factory=dict)  # what the guards said of them

    @functools.cached_property
    def _checker(self) -> GuardChecker:
        return GuardChecker(self.plan.guards, sum(ndim for _, ndim, _ in self.kinds.arguments))

    def bind(self, shapes: tuple[Any, ...], arguments: Sequence[AnyArray]) -> list[int] | None:
        values = [_as_key(arguments[position]) for position in self.plan.steering]
        if None in values:
            return self._checker.bind(shapes, arguments)
        if (symbols := self._calls.get(key := (shapes, *values), _UNSEEN)) is _UNSEEN:
            if len(self._calls) >= MAX_REMEMBERED_CALLS:
                self._calls.clear()
            symbols = self._calls[key] = self._checker.bind(shapes, arguments)
        return symbols

    def run(self, context: ExecutionContext, arguments: Sequence[AnyArray], symbols: list[int]) -> list[AnyArray]:
        try:
            return self.programs[context].run(arguments, symbols, context.explanation)
        except (Retry, Error):
            raise
        except BaseException:  # Ctrl-C strikes anywhere, and may have left the program half updated
            self.programs.pop(context, None)
            raise


def _as_key(argument: AnyArray) -> bytes | None:
    is_cheap = isinstance(argument, np.ndarray) and argument.nbytes <= LARGEST_KEY and not argument.dtype.hasobject
    return np.asarray(argument).tobytes() if is_cheap else None


@dataclass(eq=False)
class Bucket:
    """The plans of one signature, and what its calls have shown."""

    signature: Hashable
    version: object
    backoff: Backoff = field(default_factory=Backoff)
    first_sizes: dict[tuple[int, int], int] = field(default_factory=dict)  # by argument and axis
    varying: set[tuple[int, int]] = field(default_factory=set)
    plans: list[CachedPlan] = field(default_factory=list)  # most recently used first

    def find(self, kinds: Kinds, arguments: Sequence[AnyArray]) -> tuple[CachedPlan, list[int]] | None:
        shapes = tuple([argument.shape for argument in arguments])
        for position, cached in enumerate(self.plans):
            if cached.kinds == kinds and (symbols := cached.bind(shapes, arguments)) is not None:
                self.plans.insert(0, self.plans.pop(position))
                return cached, symbols
        return None

    def add(self, cached: CachedPlan) -> None:
        self.plans = [cached, *self.plans[: MAX_PLANS - 1]]

    def note_sizes(self, arguments: Sequence[AnyArray]) -> None:
        for position, argument in enumerate(arguments):
            for axis, size in enumerate(argument.shape):
                if self.first_sizes.setdefault((position, axis), size) != size:
                    self.varying.add((position, axis))


class PlanCache:
    """Its callers hold the runtime's lock."""

    def __init__(self) -> None:
        self._buckets: OrderedDict[Hashable, Bucket] = OrderedDict()

    def bucket(self, signature: Hashable, version: object) -> Bucket:
        """A new version takes the place of the old one, whose weights go with it."""
        bucket = self._buckets.get(signature)
        if bucket is None or bucket.version != version:
            bucket = self._buckets[signature] = Bucket(signature, version)
            if len(self._buckets) > MAX_SIGNATURES:
                self._buckets.popitem(last=False)
        self._buckets.move_to_end(signature)
        return bucket

    def drop_untried(self) -> None:
        """A plan that has never run may hold memory that the earlier ones need."""
        for bucket in self._buckets.values():
            bucket.plans = [each for each in bucket.plans if each.has_run] or bucket.plans
