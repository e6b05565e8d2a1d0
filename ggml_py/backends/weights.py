"""Constants on a device. Each is stored once in each layout that its readers want, and serves every plan."""

from collections.abc import Callable, Hashable
from weakref import WeakKeyDictionary, WeakValueDictionary

from ggml_py.backends.memory import Allocation
from ggml_py.ir.node import Node


class WeightStore:
    """A copy stays for as long as some program reads it, or its constant has no other."""

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[Node, WeakValueDictionary[Hashable, Allocation]] = WeakKeyDictionary()

    def get(self, weights: Node, layout: Hashable, store: Callable[[Node], Allocation]) -> Allocation:
        """The layout None is row-major."""
        if (copies := self._copies.get(weights)) is None:
            copies = self._copies[weights] = WeakValueDictionary()
        if (allocation := copies.get(layout)) is None:
            allocation = copies[layout] = store(weights)
        return allocation

    def forget(self, weights: Node) -> None:
        """For a copy that could not be filled."""
        self._copies.pop(weights, None)

    def has(self, weights: Node, layout: Hashable = None) -> bool:
        return layout in self._copies.get(weights, ())
