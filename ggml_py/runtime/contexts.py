"""Execution contexts: what a run must have to itself, and how callers are dealt among them."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from ggml_py.backends.executor import Executor
from ggml_py.backends.memory import AnyArray
from ggml_py.runtime.explanation import Explanation

MAX_CONTEXTS = 16
_SMALL_SHARE = 1 / 16  # of every running call's elements: such a call does not wait for them

Value = TypeVar("Value")


class ExecutionContext:
    """Arenas, back ends and recorded commands, which serve one thread at a time. Weights are shared."""

    def __init__(self, executors: dict[str, Executor]) -> None:
        self.executors = executors
        self.lock = threading.RLock()
        self.callers: dict[int, Sequence[AnyArray]] = {}  # the arguments of each thread that is here, or waits to be
        self.is_in_call = False  # which its own thread can see from a callback or a signal handler
        self.explanation: Explanation | None = None

    def do(self, work: Callable[["ExecutionContext"], Value], arguments: Sequence[AnyArray]) -> Value:
        """Waits for its turn."""
        thread = threading.get_ident()
        if thread in self.callers and self.lock._is_owned():  # type: ignore[attr-defined]
            return work(self)
        try:
            self.callers[thread] = arguments
            with self.lock:
                return work(self)
        finally:
            self.callers.pop(thread, None)

    def release_memory(self) -> None:
        with self.lock:
            if self.is_in_call:
                return
            for executor in self.executors.values():
                executor.results.clear()
                for arena in executor.arenas.values():
                    arena.clear()


class ContextPool:
    """Up to `width` runs go on at once, and one more if it is small. A context is made when it is first needed.

    Choosing takes no lock, which a signal handler or a fork could find held. A thread signs in to a context, and has
    it if it was the first to do so.
    """

    def __init__(self, width: int, make: Callable[[bool], ExecutionContext]) -> None:
        """`make` is told whether the context is the one for small runs."""
        self._width, self._make = min(width, MAX_CONTEXTS), make
        self._slots = {0: make(False)}

    def current(self) -> ExecutionContext | None:
        """The one in which this thread is working."""
        thread = threading.get_ident()
        for context in list(self._slots.values()):
            if thread in context.callers:
                return context
        return None

    def do(self, work: Callable[[ExecutionContext], Value], arguments: Sequence[AnyArray]) -> Value:
        """In the first context that is free, so that a lone caller needs only one."""
        if own := self.current():
            return own.do(work, arguments)
        thread = threading.get_ident()
        for slot in range(self._width):
            if not (context := self._at(slot)).callers:
                try:
                    context.callers[thread] = arguments
                    if list(context.callers)[:1] == [thread]:
                        with context.lock:
                            return work(context)
                finally:
                    context.callers.pop(thread, None)
            if slot == 0 and self._is_small(arguments):
                return self._at(self._width).do(work, arguments)
        return min(map(self._at, range(self._width)), key=lambda each: len(each.callers)).do(work, arguments)

    def _is_small(self, arguments: Sequence[AnyArray]) -> bool:
        others = [context for slot, context in self._slots.copy().items() if slot < self._width]
        running = [each for context in others for each in list(context.callers.values())]
        return _elements(arguments) < _SMALL_SHARE * min(map(_elements, running), default=0)

    @contextmanager
    def exclusively(self) -> Iterator[ExecutionContext]:
        """Keeps other threads out of every context, and gives one to work in."""
        contexts = self._safe_to_wait_for()
        with ExitStack() as held:
            for context in contexts:
                held.enter_context(context.lock)
            yield contexts[0]

    def release_memory(self) -> None:
        for context in self._safe_to_wait_for():
            context.release_memory()

    def _safe_to_wait_for(self) -> list[ExecutionContext]:
        """All, in one order for everyone. But a thread that has a context may itself be waited for."""
        return [own] if (own := self.current()) else [context for _, context in sorted(self._slots.copy().items())]

    def _at(self, slot: int) -> ExecutionContext:
        return self._slots.get(slot) or self._slots.setdefault(slot, self._make(slot == self._width))


def _elements(arguments: Sequence[AnyArray]) -> int:
    return sum(math.prod(argument.shape) for argument in arguments)
