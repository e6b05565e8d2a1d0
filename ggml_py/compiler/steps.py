"""What a device is asked to do: a list of steps, each of which reads some views and writes one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ggml_py.backends.binding import Binding
from ggml_py.compiler.views import Buffer, View
from ggml_py.ir.node import Node
from ggml_py.ir.sizes import Shape


@dataclass(eq=False)
class Step:
    what: str
    reads: list[View]
    write: View
    origin: str = field(default="", kw_only=True)
    shape: Shape | None = field(default=None, kw_only=True)  # for people to read, where `write` only spans the memory

    @property
    def buffers(self) -> list[Buffer]:
        return [view.buffer for view in (*self.reads, self.write)]


@dataclass(eq=False)
class GraphStep(Step):
    """One ggml node. Neighbours run as one graph."""

    build: Callable[[Binding], Any]


@dataclass(eq=False)
class CallStep(Step):
    """A call from Python. `prepare` takes the views as numpy arrays, the written one first, then the `sizes`; what it
    returns is called on each run until one of those changes."""

    prepare: Callable[..., Callable[[], object]]
    sizes: tuple[Any, ...] = ()


@dataclass(eq=False)
class AddressStep(CallStep):
    """A call into a library. `prepare` takes a list of the views' addresses, and a tuple of the `sizes`."""


class Growth(NamedTuple):
    """A concatenation in a larger array of the host's.

    `extend` takes its first part, its shape and the store's, and gives it and its address.
    """

    node: Node
    store: View
    extend: Callable[[Any, tuple[int, ...], tuple[int, ...]], tuple[Any, int]]


@dataclass
class Stage:
    """What runs between two visits to the host: its nodes first, then the device's steps."""

    host_nodes: list[Node] = field(default_factory=list)
    uploads: list[tuple[Node, View]] = field(default_factory=list)
    growths: list[Growth] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    downloads: list[tuple[Node, View]] = field(default_factory=list)
