"""What an operator may know of the place where it is applied, and what it may ask for there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ggml_py.onnx.graph import Graph, OnnxNode


class Inline(NamedTuple):
    """What an operator returns to have a subgraph traced in its place."""

    graph: Graph


@dataclass
class Site:
    """An operator gets one by having the keyword `site`."""

    node: OnnxNode
    stream: Callable[[int, float | None], np.random.RandomState]
    run_graph: Callable[[Graph, Sequence[Any]], list[Any]] | None = None

    @property
    def opset(self) -> int:
        return self.node.opset

    @property
    def output_count(self) -> int:
        return len(self.node.outputs)

    def call(self, body: Graph, inputs: Sequence[Any]) -> list[Any]:
        """Run a subgraph, from an eager operator. Large results stay on the device."""
        assert self.run_graph
        return self.run_graph(body, inputs)

    def generator(self, seed: float | None) -> np.random.RandomState:
        """The node's own stream of random numbers, from its `seed` attribute or else from the session's seed."""
        return self.stream(self.node.number, seed)
