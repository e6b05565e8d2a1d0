"""What a context owns, and for how long."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self
from weakref import WeakSet, ref

import numpy as np

from ggml_py.busy import busy
from ggml_py.core import transfer
from ggml_py.core.arena import Arena, address
from ggml_py.errors import InvalidArgument, InvalidState

_serials = itertools.count()


class ContextBase:
    """Holds tensors' memory and descriptions. The latter last as long as this object, so no pointer to one dangles."""

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.closed = False
        self.memory: list[object] = []
        """Whatever keeps the tensors' memory alive."""
        self.initial_values: dict[Any, np.ndarray] = {}
        """By handle, what tensors are to hold once they have memory."""
        self.functions: dict[Any, Callable[..., transfer.Values]] = {}
        """By handle, what computes each custom node."""
        self.is_in_use = False
        """Whether it has been allocated, or a graph has been made of its tensors."""
        self._arenas: list[Arena] = []
        self.parent: ref[ContextBase] | None = None
        """Of a child. It is weak, since the parent's nodes may hold the child: whoever holds a child holds both."""
        self._children: WeakSet[ContextBase] = WeakSet()
        self._lenders: dict[ContextBase, None] = {}  # Other contexts whose tensors ours refer to.
        self._lending_children: dict[Any, ContextBase] = {}  # By handle, since a loop may leave thousands.
        self._lock = threading.RLock()

    def require_open(self) -> None:
        if self.closed:
            raise InvalidState("the context is closed")

    def close(self) -> None:
        with busy(), self._lock:
            self.closed = self.is_in_use = True
            self.memory, self.initial_values, self.functions = [], {}, {}
            for child in self._children:
                child.close()

    def __enter__(self) -> Self:
        self.require_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def owner_of(self, handle: Any) -> ContextBase:
        """What holds a `ggml_tensor *`: this context, or one that its tensors refer to."""
        where = address(handle)
        for context in self._known():
            if handle in context._lending_children:
                return context._lending_children[handle]
            for arena in context._arenas:
                if where in arena.addresses:
                    return context
        raise InvalidArgument(f"the tensor at {where:#x} belongs to no context known to this one")

    def _known(self) -> Iterator[ContextBase]:
        """This context and those that it refers to. Children come last, so that a graph's operands never need them."""
        contexts, seen = [self], {self}
        for with_children in False, True:
            for context in contexts:
                yield context
                near = [context.parent and context.parent(), *context._lenders]
                if with_children:
                    with busy(), context._lock:
                        near += context._children
                contexts += [each for each in near if each and each not in seen]
                seen.update(contexts[len(seen) :])
