"""A traced function. A call finds a plan in memory, or on disk, or traces and compiles one; then it runs the plan."""

import functools
import itertools
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from ggml_py.backends.memory import AnyArray, DeviceArray
from ggml_py.busy import busy
from ggml_py.collector import paused_collector
from ggml_py.compiler.modes import Mode, Retry
from ggml_py.errors import InvalidState, blamed
from ggml_py.ir.node import Node, Result, Trace, emit
from ggml_py.ir.sizes import Dim, agree
from ggml_py.runtime.contexts import ExecutionContext
from ggml_py.runtime.plan_cache import Bucket, CachedPlan, Kinds, PlanCache
from ggml_py.runtime.program import Program
from ggml_py.runtime.runtime import Runtime
from ggml_py.runtime.saved_plans import SavedPlans

Note = TypeVar("Note")
# A name for each axis that may vary, and None for one that seems fixed. Axes of one name are likely to be equal.
AxisNames: TypeAlias = Sequence[Hashable | None]


class Argument(Protocol):
    def __call__(self, position: int, names: AxisNames | None = None) -> Node:
        """Axes that have no name are fixed until a call shows that they vary."""


# Takes a call's signature and a way to get each argument's node. Gives the results, and anything that it wants back
# when the trace is reused.
Tracer: TypeAlias = Callable[[Any, Argument], tuple[list[Result], Note]]


class Function(Generic[Note]):
    def __init__(self, runtime: Runtime, tracer: Tracer[Note], saved: SavedPlans | None = None) -> None:
        self._runtime, self._tracer, self._saved, self._cache = runtime, tracer, saved, PlanCache()

    def __call__(
        self, signature: Hashable, arguments: Sequence[AnyArray], version: object = None
    ) -> tuple[list[AnyArray], Note]:
        """`signature` is all that the tracer knows beside the arguments. A new `version` of it retires its plans."""
        runtime, arguments = self._runtime, self._runtime.accepted(arguments)
        work = functools.partial(self._run_unless_nested, signature, version, arguments)
        try:
            return runtime.in_context(work, arguments)
        except MemoryError as error:
            traceback.clear_frames(error.__traceback__)
        try:
            return runtime.with_all_memory(work, arguments)
        except MemoryError as error:
            runtime.release_memory()
            with busy(), runtime.lock:
                self._cache.drop_untried()
            traceback.clear_frames(error.__traceback__)  # the handler may want their memory for a smaller run
            raise blamed("", error) from error

    def prepare(self, signature: Hashable, arguments: Sequence[AnyArray]) -> None:
        """Plan for such arguments, without running."""

        def work(context: ExecutionContext) -> None:
            with self._runtime.lock:
                self._find(self._cache.bucket(signature, None), self._runtime.mode, arguments, context)

        self._runtime.in_context(work, arguments)

    def _run_unless_nested(
        self, signature: Hashable, version: object, arguments: Sequence[AnyArray], context: ExecutionContext
    ) -> tuple[list[AnyArray], Note]:
        if context.is_in_call:  # a second call would overwrite the first one's activations
            raise InvalidState("it was called from within its own call, as by a signal handler or an on_host function")
        try:
            context.is_in_call = True
            return self._run(signature, version, arguments, context)
        finally:
            context.is_in_call = False

    def _run(
        self, signature: Hashable, version: object, arguments: Sequence[AnyArray], context: ExecutionContext
    ) -> tuple[list[AnyArray], Note]:
        with self._runtime.lock:
            bucket = self._cache.bucket(signature, version)
            first = mode = bucket.backoff.first_mode(self._runtime.mode)
            cached, symbols = self._find(bucket, mode, arguments, context)
        while True:
            try:
                results = cached.run(context, arguments, symbols)
                break
            except Retry as retry:
                mode = retry.mode
            with self._runtime.lock:
                self._note_run(signature, cached)
                cached, symbols = self._find(bucket, mode, arguments, context)
        bucket.backoff.record(first, mode)
        self._note_run(signature, cached)
        return results, cached.note

    def _note_run(self, signature: Hashable, cached: CachedPlan) -> None:
        """Only a plan that has run is saved."""
        cached.has_run = True
        if self._saved and not cached.is_saved:
            with self._runtime.lock:
                self._saved.save(signature, cached)

    def _find(
        self, bucket: Bucket, mode: Mode, arguments: Sequence[AnyArray], context: ExecutionContext
    ) -> tuple[CachedPlan, list[int]]:
        """A plan that fits the arguments and has a program for this context, and the values of its symbols."""
        described = tuple([(each.dtype, each.ndim, type(each) is DeviceArray) for each in arguments])
        kinds = Kinds(mode, self._runtime.usable_threads(), described)
        if not (found := bucket.find(kinds, arguments)):
            bucket.note_sizes(arguments)
            found = self._saved and self._saved.load(bucket.signature, kinds, arguments)
            found = found or self._compile(bucket, kinds, arguments)
            bucket.add(found[0])
        cached, symbols = found
        if context not in cached.programs:
            executor = context.executors[cached.plan.where]
            with paused_collector():
                cached.programs[context] = Program(cached.plan, executor, symbols, self._runtime.lock)
        return found

    def _compile(self, bucket: Bucket, kinds: Kinds, arguments: Sequence[AnyArray]) -> tuple[CachedPlan, list[int]]:
        trace = Trace(arguments, self._runtime.constants.copy)
        resident = {position for position, (*_, is_on_gpu) in enumerate(kinds.arguments) if is_on_gpu}
        with trace.recording():
            results, note = self._tracer(bucket.signature, _Arguments(trace, bucket))
            with paused_collector():
                plan = self._runtime.compile(trace, results, kinds.mode, resident)
        return CachedPlan(kinds, plan, note), list(plan.hints)


class _Arguments:
    """Makes the node of each argument that the tracer asks for, with a symbol for each axis that may vary."""

    def __init__(self, trace: Trace, bucket: Bucket) -> None:
        self._trace, self._bucket = trace, bucket
        self._first_symbols = list(itertools.accumulate((each.ndim for each in trace.arguments), initial=0))
        self._named: dict[Hashable, Dim] = {}

    def __call__(self, position: int, names: AxisNames | None = None) -> Node:
        argument = self._trace.arguments[position]
        shape = tuple(self._size(position, axis, names[axis] if names else None) for axis in range(argument.ndim))
        return emit("input", (), shape, argument.dtype, position=position)

    def _size(self, position: int, axis: int, name: Hashable | None) -> Dim:
        size = self._trace.scope.symbol(self._first_symbols[position] + axis)
        if name is None and (position, axis) in self._bucket.varying:
            name = ("was, is", self._bucket.first_sizes[position, axis], self._trace.arguments[position].shape[axis])
        # Sizes 0 and 1 change what broadcasts and which kernel is best, so they get traces of their own.
        if name is None or size <= 1:
            return int(size)
        return self._named[name] if agree(self._named.setdefault(name, size), size) else size
