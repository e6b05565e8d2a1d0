"""A traced function: it keeps a program for each family of input shapes, and traces again when none fits."""

import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from ggml_py.busy import busy
from ggml_py.errors import Error, blamed
from ggml_py.plan.memory import Tensor
from ggml_py.plan.program import Program, Result
from ggml_py.plan.runtime import Runtime
from ggml_py.plan.target import SAFER, Arithmetic
from ggml_py.trace.node import Node, Trace, ancestors, emit
from ggml_py.trace.sizes import Dim, Scope, agree, hint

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
    scope: Scope
    program: Program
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
        with busy(), self._runtime.lock:
            try:
                return self._run(arguments)
            except MemoryError:
                self._runtime.release_memory()  # and with it the room that was left for growth
            try:
                return self._run(arguments)
            except MemoryError as error:
                self._runtime.release_memory()
                # A program made for this call may hold memory that the earlier ones need.
                self._variants = [each for each in self._variants if each.has_run] or self._variants
                traceback.clear_frames(error.__traceback__)  # the handler may want their memory for a smaller run
                raise blamed("", error) from error

    def _run(self, arguments: Sequence[Tensor]) -> tuple[list[Tensor], Note]:
        first = arithmetic = self._safer if self._detour else self._runtime.arithmetic
        while True:
            variant, atoms = self._find(arguments, arithmetic)
            try:
                results = variant.program.run(arguments, atoms)
            except Error:
                raise
            except BaseException:  # Ctrl-C strikes anywhere, and may have left the program half updated
                variant.kinds = ()  # which no call matches; its weights stay for the next trace
                raise
            variant.has_run = True
            if results is not None:
                break
            arithmetic = SAFER[arithmetic]
        if self._detour:
            self._safer, self._detour = arithmetic, self._detour - 1
        elif arithmetic == first:
            self._misses = 0
        else:
            self._safer, self._misses = arithmetic, self._misses + 1
            self._detour = min(2**self._misses, LONGEST_DETOUR) if self._misses >= MAX_MISSES else 0
        return results, variant.note

    def prepare(self, arguments: Sequence[Tensor]) -> None:
        """Trace and plan for such arguments, without running."""
        with busy(), self._runtime.lock:
            self._find(arguments, self._runtime.arithmetic)

    def _find(self, arguments: Sequence[Tensor], arithmetic: Arithmetic) -> tuple[_Variant[Note], list[int]]:
        self._runtime.check_open()
        shapes = tuple([argument.shape for argument in arguments])
        threads = self._runtime.usable_threads()
        kinds = (arithmetic, threads, *[(argument.dtype, argument.ndim, type(argument)) for argument in arguments])
        for position, variant in enumerate(self._variants):
            if variant.kinds == kinds and (atoms := self._bind(variant, shapes, arguments)) is not None:
                self._variants.insert(0, self._variants.pop(position))
                return variant, atoms
        variant = self._trace(kinds, arguments)
        self._variants = [variant, *self._variants[: MAX_PROGRAMS - 1]]
        return variant, variant.scope.hints

    @staticmethod
    def _bind(variant: _Variant[Note], shapes: tuple[Any, ...], arguments: Sequence[Tensor]) -> list[int] | None:
        values = [_as_key(arguments[position]) for position in variant.steering]
        if (atoms := variant.calls.get(key := (shapes, *values))) is None:
            atoms = variant.scope.bind([size for shape in shapes for size in shape], arguments)
            if atoms is not None and None not in values:
                if len(variant.calls) >= MAX_REMEMBERED_CALLS:
                    variant.calls.clear()
                variant.calls[key] = atoms
        return atoms

    def _trace(self, kinds: tuple[Any, ...], arguments: Sequence[Tensor]) -> _Variant[Note]:
        trace = Trace(arguments)
        first_atoms = [0]
        for argument in arguments:
            first_atoms.append(first_atoms[-1] + argument.ndim)
        named: dict[Hashable, Dim] = {}

        def size_of(position: int, axis: int) -> Dim:
            size = trace.scope.atom(first_atoms[position] + axis)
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
            return _Variant(kinds, trace.scope, Program(self._runtime, trace, results, kinds[0]), note, steering)

    def _name_of(self, position: int, axis: int, size: int) -> Hashable | None:
        if position in self._axis_names and (name := self._axis_names[position][axis]) is not None:
            return name
        first = self._first_sizes.setdefault((position, axis), size)
        if size != first:
            self._varying.add((position, axis))
        return (first, size) if (position, axis) in self._varying else None
