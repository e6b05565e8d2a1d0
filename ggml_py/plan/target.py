"""What a program needs from a device."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Protocol

import numpy as np

from ggml_py.plan.binding import Binding
from ggml_py.plan.lowering import Lowering
from ggml_py.plan.memory import Arena, Tensor
from ggml_py.plan.placement import Placement
from ggml_py.plan.rewriting import Rule
from ggml_py.plan.steps import Step
from ggml_py.trace.node import Node

# How much a program leaves to chance. "half": 16-bit operands. "split": on a GPU each float32 as two float16 parts;
# on the CPU float32, with kernels that may lose a NaN. "plain": float32 and no such kernels. "decoded": the same, and
# narrow weights that need it are decoded to float32. All but the last notice a value that they cannot carry, and the
# run is then repeated with the next.
Arithmetic = Literal["half", "split", "plain", "decoded"]
SAFER: dict[Arithmetic, Arithmetic] = {"half": "split", "split": "plain", "plain": "decoded"}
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

    def lowering(
        self,
        nodes: Sequence[Node],
        placement: Placement,
        kept: Collection[Node],
        arithmetic: Arithmetic,
        wide: Collection[Node],
    ) -> Lowering:
        """The `wide` nodes keep their bits even in half arithmetic."""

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
