"""What the runtime needs from a device."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np

from ggml_py.backends.binding import Binding
from ggml_py.backends.host_memory import ResultPool
from ggml_py.backends.memory import Allocation, AnyArray, Arena
from ggml_py.compiler.plan import Dispatch
from ggml_py.compiler.target import Target
from ggml_py.compiler.views import Buffer
from ggml_py.ir.reference import Ints


class Commands(Protocol):
    """A stage's dispatches, ready to run in one execution context."""

    def refresh(self) -> None:
        """Follow the binding's sizes and addresses. It may touch weights, so the caller holds the runtime's lock."""

    def run(self) -> None: ...

    def time(self, position: int) -> float:
        """The seconds that one dispatch takes, once those before it have run."""


class Executor(Protocol):
    """One execution context's part of a device."""

    arenas: dict[str, Arena]  # by memory space
    results: ResultPool  # on the host

    def weights(self, buffer: Buffer) -> Allocation: ...

    def commands(self, dispatches: Sequence[Dispatch], binding: Binding) -> Commands: ...

    def running(self) -> AbstractContextManager[object]:
        """Commands are made and run inside this."""
        return nullcontext()

    def attach(self, binding: Binding, buffers: tuple[int, ...], values: list[Any]) -> list[AnyArray]:
        """Point buffers at values. What is returned must live until the run ends."""

    def extend(
        self, binding: Binding, buffers: tuple[int, ...], starts: list[Any], shape: Ints, room: Ints
    ) -> list[AnyArray]:
        """Point buffers at stores of the shape `room` that begin with `starts`. Gives their corners of `shape`."""

    def copy(self, target: np.ndarray, source: np.ndarray) -> np.ndarray:
        """To or from a mapped buffer. Returns `target`."""
        target[...] = source
        return target

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> AnyArray: ...


class RunnableTarget(Target, Protocol):
    """A device with the weights that all of a runtime's execution contexts read."""

    def identity(self) -> Hashable:
        """All that a plan for it depends on."""

    def executor(self) -> Executor: ...
