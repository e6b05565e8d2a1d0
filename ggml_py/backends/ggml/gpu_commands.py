"""A stage's dispatches as one ggml graph on Vulkan."""

import functools
from collections.abc import Sequence

from ggml_py.backends import calls
from ggml_py.backends.binding import Binding
from ggml_py.backends.ggml.graphs import Tensors, lone_graph
from ggml_py.backends.timing import seconds_without_start
from ggml_py.compiler.plan import Dispatch
from ggml_py.core.backend import Backend


class GraphCommands:
    def __init__(self, backend: Backend, dispatches: Sequence[Dispatch], binding: Binding) -> None:
        self._computing, self._tensors = functools.partial(calls.computing, backend), Tensors(binding, dispatches)
        self._nodes = [each.kernel.node(self._tensors, each) for each in dispatches]
        self._compute = self._computing(self._tensors.graph(self._nodes))

    def refresh(self) -> None:
        self._tensors.refresh()

    def run(self) -> None:
        self._compute()

    def time(self, position: int) -> float:
        return seconds_without_start(lambda count: self._computing(lone_graph([self._nodes[position]] * count)))
