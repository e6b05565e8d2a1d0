"""What a program needs from a device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np

from ggml_py.backends.binding import Binding
from ggml_py.backends.memory import Arena, Tensor
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.modes import Arithmetic
from ggml_py.compiler.plan import Plan
from ggml_py.compiler.rewriting import Rule
from ggml_py.compiler.steps import Step
from ggml_py.ir.node import Node

Launch = Callable[[], object]


class Target(Protocol):
    where: str
    arenas: dict[str, Arena]

    def half_roundoff(self) -> float | None:
        """The unit roundoff of its 16-bit operands, if it has any."""

    def rules(self, nodes: Sequence[Node], arithmetic: Arithmetic) -> Sequence[Rule]:
        """Rewrites into what this device runs best."""

    def declines(self, node: Node) -> str | None:
        """Why the node must run on the host, if it must."""

    def lowering(self, plan: Plan) -> Lowering: ...

    def launcher(self, graph: Any, binding: Binding, steps: Sequence[Step]) -> Launch:
        """What runs the ggml graph of these steps with the binding's current sizes and addresses."""

    def merged(self, launches: list[Launch]) -> list[Launch]:
        """The same work in as few launches as can be. They hold until a size or an address changes."""
        return launches

    def running(self) -> AbstractContextManager[object]:
        """Steps are made and run inside this."""
        return nullcontext()

    def attach(self, binding: Binding, buffer: int, value: Tensor) -> Tensor:
        """Point a buffer at a value. What is returned must live until the run ends."""

    def copy(self, target: np.ndarray, source: np.ndarray) -> np.ndarray:
        """To or from a mapped buffer. Returns `target`."""
        target[...] = source
        return target

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Tensor: ...
