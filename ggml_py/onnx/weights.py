"""Names for a model's large constants, by which a saved plan refers to them."""

from collections.abc import Callable
from typing import Literal

from ggml_py.ir.node import Node

Place = Literal["file", "graph"]  # where the bytes were: in a span or a file of their own, or in the protobuf
WeightName = tuple[Place, int]


class NamedWeights:
    """They are numbered in the order in which the graph mentions them."""

    def __init__(self) -> None:
        self._leaves: dict[Place, list[Node]] = {"file": [], "graph": []}
        self._names: dict[Node, WeightName] = {}

    def add(self, place: Place, node: Node) -> None:
        while node.inputs:
            node = node.inputs[0]
        self._names.setdefault(node, (place, len(self._leaves[place])))
        self._leaves[place].append(node)

    def name_of(self, node: Node) -> WeightName | None:
        return self._names.get(node)

    def find(self, name: WeightName, build: Callable[[], object]) -> Node:
        """Those in the protobuf are known once `build` has built the graph."""
        place, number = name
        if place == "graph":
            build()
        return self._leaves[place][number]
