"""A traced function: it keeps a program for each family of input shapes, and traces again when none fits."""

import functools
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from ggml_py.backends.memory import Tensor
from ggml_py.busy import busy
from ggml_py.compiler.modes import SAFER, Arithmetic
from ggml_py.compiler.pipeline import Result, compile_plan
from ggml_py.compiler.plan import Plan
from ggml_py.errors import Error, blamed
from ggml_py.ir.node import Node, Trace, ancestors, emit
from ggml_py.ir.sizes import Dim, agree, hint
from ggml_py.runtime.contexts import ExecutionContext
from ggml_py.runtime.program import Program
from ggml_py.runtime.runtime import Runtime

MAX_PROGRAMS = 32
MAX_REMEMBERED_CALLS = 512
LARGEST_KEY = 1024  # bytes
MAX_MISSES = 3  # calls in a row that needed safer arithmetic, before the next ones start with it
LONGEST_DETOUR = 256  # calls that do so, before the usual arithmetic is tried again

Note = TypeVar("Note")
# A name for each axis that may vary, and None for one that seems fixed. Axes of one name are likely to be equal.
AxisNames: TypeAlias = Sequence[Hashable | None]
# Takes a way to get each argument's node; gives the results, and anything that it wants back when the trace is reused.
Tracer: TypeAlias = Callable[[Callable[[int], Node]], tuple[list[Result], Note]]


@dataclass
class _Variant(Generic[Note]):
    kinds: tuple[Any, ...]
    plan: Plan
    programs: dict[ExecutionContext, Program]
    note: Note
    steering: list[int]  # the arguments whose values the tracing read
    calls: dict[tuple[Any, ...], list[int]] = field(default_factory=dict)
    has_run: bool = False


def _as_key(argument: Tensor) -> bytes | None:
    is_cheap = isinstance(argument, np.ndarray) and argument.nbytes <= LARGEST_KEY and not argument.dtype.hasobject
    return np.asarray(argument).tobytes() if is_cheap else None


class Function(Generic[Note]):
    """Axes that have no name in `axis_names` are fixed until a call shows that they vary."""

    def __init__(self, runtime: Runtime, tracer: Tracer[Note], axis_names: dict[int, AxisNames] | None = None) -> None:
        self._runtime, self._tracer, self._axis_names = runtime, tracer, axis_names or {}
        self._variants: list[_Variant[Note]] = []  # most recently used first
        self._safer, self._misses, self._detour = runtime.arithmetic, 0, 0
        self._first_sizes: dict[tuple[int, int], int] = {}
        self._varying: set[tuple[int, int]] = set()

    def __call__(self, arguments: Sequence[Tensor]) -> tuple[list[Tensor], Note]:
        runtime, work = self._runtime, functools.partial(self._run, arguments)
        try:
            return runtime.in_context(work, arguments)
        except MemoryError as error:
            traceback.clear_frames(error.__traceback__)
        try:
            return runtime.with_all_memory(work, arguments)
        except MemoryError as error:
            runtime.release_memory()
            with busy(), runtime.lock:  # a program made for this call may hold memory that the earlier ones need
                self._variants = [each for each in self._variants if each.has_run] or self._variants
            traceback.clear_frames(error.__traceback__)  # the handler may want their memory for a smaller run
            raise blamed("", error) from error

    def _run(self, arguments: Sequence[Tensor], context: ExecutionContext) -> tuple[list[Tensor], Note]:
        first = arithmetic = self._safer if self._detour else self._runtime.arithmetic
        while True:
            variant, symbols = self._find(arguments, arithmetic, context)
            try:
                results = variant.programs[context].run(arguments, symbols, context.explanation)
            except Error:
                raise
            except BaseException:  # Ctrl-C strikes anywhere, and may have left the program half updated
                variant.kinds = ()  # which no call matches; its weights stay for the next trace
                raise
            variant.has_run = True
            if results is not None:
                break
            arithmetic = SAFER[arithmetic]
        if detour := self._detour:
            self._safer, self._detour = arithmetic, detour - 1
        elif arithmetic == first:
            self._misses = 0
        else:
            self._safer, self._misses = arithmetic, self._misses + 1
            self._detour = min(2**self._misses, LONGEST_DETOUR) if self._misses >= MAX_MISSES else 0
        return results, variant.note

    def prepare(self, arguments: Sequence[Tensor]) -> None:
        """Trace and plan for such arguments, without running."""
        self._runtime.in_context(functools.partial(self._find, arguments, self._runtime.arithmetic), arguments)

    def _find(
        self, arguments: Sequence[Tensor], arithmetic: Arithmetic, context: ExecutionContext
    ) -> tuple[_Variant[Note], list[int]]:
        """A variant that fits the arguments and has a program for this context, and the values of its symbols."""
        shapes = tuple([argument.shape for argument in arguments])
        threads = self._runtime.usable_threads()
        kinds = (arithmetic, threads, *[(argument.dtype, argument.ndim, type(argument)) for argument in arguments])
        with self._runtime.lock:
            for position, variant in enumerate(self._variants):
                if variant.kinds != kinds or (symbols := self._bind(variant, shapes, arguments)) is None:
                    continue
                if context not in variant.programs:
                    variant.calls.clear()  # lowering may leave more guards
                    variant.programs[context] = Program(variant.plan, context, self._runtime.lock)
                    return self._find(arguments, arithmetic, context)
                self._variants.insert(0, self._variants.pop(position))
                return variant, symbols
            variant = self._trace(kinds, arguments, context)
            self._variants = [variant, *self._variants[: MAX_PROGRAMS - 1]]
            return variant, variant.plan.scope.hints.copy()

    @staticmethod
    def _bind(variant: _Variant[Note], shapes: tuple[Any, ...], arguments: Sequence[Tensor]) -> list[int] | None:
        values = [_as_key(arguments[position]) for position in variant.steering]
        if (symbols := variant.calls.get(key := (shapes, *values))) is None:
            symbols = variant.plan.scope.bind([size for shape in shapes for size in shape], arguments)
            if symbols is not None and None not in values:
                if len(variant.calls) >= MAX_REMEMBERED_CALLS:
                    variant.calls.clear()
                variant.calls[key] = symbols
        return symbols

    def _trace(self, kinds: tuple[Any, ...], arguments: Sequence[Tensor], context: ExecutionContext) -> _Variant[Note]:
        trace = Trace(arguments)
        trace.copies = self._runtime.copies
        first_symbols = [0]
        for argument in arguments:
            first_symbols.append(first_symbols[-1] + argument.ndim)
        named: dict[Hashable, Dim] = {}

        def size_of(position: int, axis: int) -> Dim:
            size = trace.scope.symbol(first_symbols[position] + axis)
            name = self._name_of(position, axis, hint(size))
            # Sizes 0 and 1 change what broadcasts and which kernel is best, so they get traces of their own.
            if name is None or size <= 1:
                return int(size)
            return named[name] if agree(named.setdefault(name, size), size) else size

        def node_of(position: int) -> Node:
            shape = tuple(size_of(position, axis) for axis in range(arguments[position].ndim))
            return emit("input", (), shape, arguments[position].dtype, position=position)

        with trace.recording():
            results, note = self._tracer(node_of)
            steering = [node.attrs["position"] for node in ancestors(trace.read) if node.op == "input"]
            plan = compile_plan(self._runtime, context.targets, trace, results, kinds[0])
            return _Variant(kinds, plan, {context: Program(plan, context, self._runtime.lock)}, note, steering)

    def _name_of(self, position: int, axis: int, size: int) -> Hashable | None:
        if position in self._axis_names and (name := self._axis_names[position][axis]) is not None:
            return name
        first = self._first_sizes.setdefault((position, axis), size)
        if size != first:
            self._varying.add((position, axis))
        return (first, size) if (position, axis) in self._varying else None
