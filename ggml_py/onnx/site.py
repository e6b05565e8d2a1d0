"""What an operator may know of the place where it is applied, and what it may ask for there."""

from collections.abc import Callable, Collection, Sequence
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
    shared: Collection[tuple[int, int]] = ()  # pairs of an output and the input whose memory it is bound to

    @property
    def opset(self) -> int:
        return self.node.opset

    @property
    def output_count(self) -> int:
        return len(self.node.outputs)

    def is_wanted(self, output: int) -> bool:
        return output < len(self.node.outputs) and self.node.outputs[output] is not None

    def shares_buffer(self, output: int, source: int) -> bool:
        """Whether the caller has bound this output of the node to the memory of this input."""
        return self.is_wanted(output) and (self.node.outputs[output], self.node.inputs[source]) in self.shared

    def call(self, body: Graph, inputs: Sequence[Any]) -> list[Any]:
        """Run a subgraph, from an eager operator. Large results stay on the device."""
        assert self.run_graph
        return self.run_graph(body, inputs)

    def generator(self, seed: float | None) -> np.random.RandomState:
        """The node's own stream of random numbers, from its `seed` attribute or else from the session's seed."""
        return self.stream(self.node.number, seed)
