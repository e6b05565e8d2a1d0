"""Computing a node's value on the host: for constants, and for inputs whose values steer the tracing."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggml_py.errors import Error, Unsupported
from ggml_py.ir.limits import MAX_BYTES, MAX_SIZES, check_array, check_bytes
from ggml_py.ir.node import Node, ancestors, apply, current_trace, to_sizes
from ggml_py.ir.primitives import PRIMITIVES
from ggml_py.ir.sizes import Dim, Size, evaluate, hint, product, total

CHEAP = 4096  # elements: the host computes such nodes before each run, to choose a trace
MOST_CHEAP_NODES = 512
_MAY_VARY = (tuple, Size)


class NeedsValue(Exception):
    """Tracing cannot go on until a device has computed a node."""


def substitute(value: Any, value_of: Callable[[Size], int]) -> Any:
    """An attribute with its sizes made integers."""
    if isinstance(value, tuple):
        parts = [substitute(part, value_of) if isinstance(part, _MAY_VARY) else part for part in value]
        return tuple.__new__(type(value), parts)  # a named one stays so
    return value_of(value) if isinstance(value, Size) else value


def sizes_in(value: Any) -> tuple[Size, ...]:
    found: dict[Size, int] = {}
    substitute(value, lambda size: found.setdefault(size, 0))
    return tuple(found)


def resolve_attrs(attrs: Mapping[str, Any], symbols: Sequence[int]) -> dict[str, Any]:
    return {name: substitute(value, lambda size: size.evaluate(symbols)) for name, value in attrs.items()}


class Computation:
    """Gives the value of the last of some nodes, which are its ancestors, on any number of calls."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._last = nodes[-1]
        computed = [node for node in nodes if not node.is_constant]  # constants were checked when they were made
        self._arrays = [(node.shape, node.dtype) for node in computed if not _is_always_small(node)]
        self._sized = {node for node in nodes if sizes_in(tuple(node.attrs.values()))}
        last_readers = {source: node for node in nodes for source in node.inputs}
        self._steps = [(node, {each for each in node.inputs if last_readers[each] is node}) for node in nodes]

    def __call__(self, symbols: Sequence[int] = (), arguments: Sequence[Any] = ()) -> np.ndarray:
        for shape, dtype in self._arrays:
            check_array([evaluate(size, symbols) for size in shape], dtype)
        values: dict[Node, np.ndarray] = {}
        with np.errstate(all="ignore"):
            for node, spent in self._steps:
                if (value := node.value) is not None:
                    values[node] = value
                elif node.op == "input":
                    values[node] = np.asarray(arguments[node.attrs["position"]])
                else:
                    attrs = resolve_attrs(node.attrs, symbols) if node in self._sized else node.attrs
                    values[node] = apply(node, [values[source] for source in node.inputs], attrs)
                for source in spent:
                    del values[source]
        return values[self._last]


def _is_always_small(node: Node) -> bool:
    return not sizes_in(node.shape) and 0 < node.size <= CHEAP


def check_memory(nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
    """Refuse a plan that is far too large to run. A later call on which it grows that large is traced afresh."""
    arrays = dict.fromkeys((node.shape, node.dtype) for node in nodes)
    nbytes = (product(size for size in shape if hint(size)) * dtype.itemsize for shape, dtype in arrays)
    if total(nbytes) > MAX_BYTES:  # one guard, and not one for each shape
        for node in nodes:
            check_array(map(int, node.shape), node.dtype, node.origin)
    held = {*outputs, *(node for node in nodes if node.is_constant and node.value is None)}
    check_bytes(sum(hint(node.size) * node.dtype.itemsize for node in held), "the results and the folded constants")


def constant_value(node: Node) -> np.ndarray:
    return node.value if node.value is not None else Computation(ancestors([node]))()


def read_value(node: Node) -> np.ndarray:
    """The node's value on this call. The trace will serve only calls on which it is the same."""
    if node.is_constant:
        return constant_value(node)
    if node.op == "sizes":
        return np.array([int(size) for size in node.attrs["sizes"]], node.dtype).reshape(node.attrs["shape"])
    nodes, value = _read(node)
    current_trace().scope.derive([], SameValue(nodes, value))
    return value


def read_sizes(node: Node) -> list[Dim]:
    """The elements of an integer node, as sizes: the trace will serve other values too."""
    if hint(node.size) > MAX_SIZES:
        raise Unsupported(f"a list of {node.size} sizes; the limit is {MAX_SIZES:,}")
    if node.is_constant:
        return [int(size) for size in constant_value(node).flat]
    if (known := to_sizes(node)) is not None:
        return list(known.flat)
    trace = current_trace()
    if node not in trace.sizes_read:  # every layer of a decoder asks for the same lengths
        nodes, value = _read(node)
        trace.sizes_read[node] = trace.scope.derive(value.ravel().tolist(), ValueAsSizes(nodes, value.shape))
    return list(trace.sizes_read[node])


def is_free_to_read(node: Node) -> bool:
    """Whether it follows cheaply from integers that lie on the host, so that `read_sizes` waits for no device."""
    arguments = current_trace().arguments
    needed = ancestors([node], stop_at=lambda source: source.is_constant or _is_costly(source))
    return len(needed) <= MOST_CHEAP_NODES and not any(
        _is_costly(source)
        or (source.dtype.kind not in "iub" and not source.is_constant)
        or (source.op == "input" and not isinstance(arguments[source.attrs["position"]], np.ndarray))
        for source in needed
    )


@dataclass
class _ValueGuard:
    nodes: list[Node]

    @functools.cached_property
    def _computation(self) -> Computation:
        return Computation(self.nodes)

    def _compute_again(self, symbols: list[int], arguments: Sequence[Any]) -> np.ndarray | None:
        try:
            return self._computation(symbols, arguments)
        except Error:
            return None  # tracing afresh meets the same fault, and can say where it is


@dataclass
class SameValue(_ValueGuard):
    """A guard: the last of the nodes has this value."""

    value: np.ndarray

    @property
    def defines(self) -> int:
        return 0

    def holds(self, symbols: list[int], arguments: Sequence[Any]) -> bool:
        again = self._compute_again(symbols, arguments)
        if again is None or again.shape != self.value.shape:
            return False
        if self.value.dtype.hasobject:
            return bool(again.tolist() == self.value.tolist())
        return again.tobytes() == self.value.tobytes()

    def __str__(self) -> str:
        return f"{self.nodes[-1]} is {self.value.ravel()[:8].tolist()!r}"


@dataclass
class ValueAsSizes(_ValueGuard):
    """A guard that defines a symbol for each element of the last of the nodes."""

    shape: tuple[int, ...]

    @property
    def defines(self) -> int:
        return math.prod(self.shape)

    def holds(self, symbols: list[int], arguments: Sequence[Any]) -> bool:
        again = self._compute_again(symbols, arguments)
        if again is None or again.shape != self.shape:
            return False
        symbols += again.ravel().tolist()
        return True

    def __str__(self) -> str:
        return f"the elements of {self.nodes[-1]}"


def _read(node: Node) -> tuple[list[Node], np.ndarray]:
    trace = current_trace()
    if not trace.reads_anything:
        needed = ancestors([node], stop_at=lambda source: source.is_constant or _is_costly(source))
        if len(needed) > MOST_CHEAP_NODES or any(map(_is_costly, needed)):
            raise NeedsValue
    nodes = ancestors([node])
    if any(source.attrs.get("varies") for source in nodes):
        raise Unsupported("a random value decides a shape or a branch")
    trace.read.append(node)
    trace.scope.reads_values |= any(source.op == "input" for source in nodes)
    return nodes, Computation(nodes)(trace.scope.hints, trace.arguments).copy()


def _is_costly(node: Node) -> bool:
    if node.is_constant or node.op == "input":
        return False
    return hint(node.size) > CHEAP or PRIMITIVES[node.op].multiply_adds is not None or bool(node.attrs.get("varies"))
