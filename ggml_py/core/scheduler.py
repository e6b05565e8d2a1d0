"""Computing graphs in little memory, and across devices."""

from typing import Self, cast

from ggml_py.core.backend import Backend
from ggml_py.core.context import Tensor
from ggml_py.core.device import Device
from ggml_py.core.execution import Execution
from ggml_py.core.graph import Graph, require_graph
from ggml_py.errors import InvalidArgument, InvalidState, InvalidType

_MOST_BACKENDS = 15


class Scheduler:
    """Runs each node on the first of its back ends that can, and reuses the memory of intermediate values.

    It serves one graph at a time. Tensors that have no memory of their own borrow some until the next graph is
    allocated: the leaves, which can then be set, and the outputs, which can be read.
    """

    def __init__(self, *backends: Backend) -> None:
        if not all(isinstance(backend, Backend) for backend in backends):
            raise InvalidType(f"a scheduler takes back ends, not {backends!r}")
        if not 1 <= len(set(backends)) == len(backends) <= _MOST_BACKENDS:
            raise InvalidArgument(f"a scheduler takes 1 to {_MOST_BACKENDS} distinct back ends, not {backends!r}")
        self.backends = backends
        self._graph: Graph | None = None
        self._execution: Execution | None = None

    def alloc(self, graph: Graph) -> None:
        require_graph(graph)
        pool = self._execution.pool if self._execution else None
        self.close()
        self._execution, self._graph = Execution(graph, self.backends, pool), graph

    def _execution_of(self, graph: Graph) -> Execution:
        require_graph(graph)
        if self._execution is None or graph is not self._graph or self._execution.is_stale:
            raise InvalidState("the graph has no memory from this scheduler; call alloc(graph), then set its leaves")
        return self._execution

    def compute(self, graph: Graph) -> None:
        self._execution_of(graph).compute()

    def placement(self, graph: Graph) -> dict[Tensor, Device]:
        """Where each node of the allocated graph runs."""
        placed = self._execution_of(graph).placement
        return {cast(Tensor, step.node.tensor): backend.device for step, backend in placed.items() if not step.is_added}

    @property
    def size(self) -> int:
        """The bytes of memory held, on all devices."""
        return self._execution.pool.size if self._execution else 0

    def close(self) -> None:
        """Take back and free the memory."""
        if self._execution is not None:
            self._execution.release()
        self._graph = self._execution = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class GraphAllocator(Scheduler):
    """A scheduler for one back end, whose own `compute` then runs the allocated graph."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)

    def alloc(self, graph: Graph) -> None:
        super().alloc(graph)
        self.backends[0].executions[graph] = self._execution_of(graph)
