"""Nodes of a trace, and how they come to be: equal nodes are shared, and small constant ones fold at once."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ggml_py.errors import BAD_VALUES, InvalidState, blamed
from ggml_py.ir.limits import check_array, check_rank
from ggml_py.ir.primitives import MOVEMENT, PRIMITIVES, REFERENCES
from ggml_py.ir.reference import is_integer
from ggml_py.ir.sizes import Dim, Scope, Shape, Size, hint, product

SMALL = 1024  # elements: such constants fold while tracing, and larger ones when a device first needs them
LARGEST_GROWN_CONSTANT = 1 << 22  # elements: a result that outgrows its inputs and this is computed on each run

_OUTSIDE = "a symbolic array is used outside the call that was being traced"
_numbers = itertools.count()


class Node:
    """One primitive applied to earlier nodes. Nodes never change, apart from where a constant keeps its value."""

    __slots__ = ("__weakref__", "attrs", "dtype", "inputs", "is_constant", "number", "op", "origin", "shape", "value")

    def __init__(self, op: str, inputs: tuple[Node, ...], shape: Shape, dtype: np.dtype, attrs: dict[str, Any]) -> None:
        self.op, self.inputs, self.shape, self.dtype, self.attrs = op, inputs, shape, dtype, attrs
        self.number = next(_numbers)  # inputs always have lower numbers
        self.origin = ""  # what the user calls the place where this node arose
        self.is_constant = False
        self.value: np.ndarray | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{self.op} -> {self.dtype}{list(self.shape)}"


class Result(NamedTuple):
    """One output of a trace."""

    node: Node
    to_host: bool = True  # or else it may stay on the GPU
    reader: str = ""  # what needs it on the host in mid-graph, if anything does
    is_final: bool = True  # or else a later trace or an eager operator goes on from it
    overwrites: int | None = None  # the position of an argument whose memory the caller gives up for it


class Trace:
    """The recording of one call."""

    def __init__(self, arguments: Sequence[Any] = (), copy: Callable[[np.ndarray], Node] | None = None) -> None:
        """`copy` makes a constant of an array that its owner may change."""
        self.arguments, self.copy = arguments, copy
        self.scope = Scope(size for argument in arguments for size in argument.shape)
        self.origin = ""
        self.first_number = next(_numbers)
        self.read: list[Node] = []  # nodes whose values steered the tracing
        self.sizes_read: dict[Node, list[Dim]] = {}  # the symbols that stand for some of those
        self.reads_anything = True  # or only what costs the host little
        self.nodes: dict[tuple[Any, ...], Node] = {}

    @contextmanager
    def recording(self) -> Iterator[Trace]:
        outer, _active.trace = _active.trace, self
        try:
            yield self
        finally:
            _active.trace = outer


class _Active(threading.local):
    trace: Trace | None = None


_active = _Active()
# Constants outlive traces, so that every trace of a model finds the same weights on the device.
_constants: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()


def active_trace() -> Trace | None:
    return _active.trace


def current_trace() -> Trace:
    if _active.trace is None:
        raise InvalidState(_OUTSIDE)
    return _active.trace


def constant(value: np.ndarray) -> Node:
    """A node for a value that nobody will change."""
    node = Node("constant", (), value.shape, value.dtype, {})
    node.is_constant, node.value = True, value
    if value.size > SMALL or value.dtype.hasobject:
        return node
    return _constants.setdefault((value.dtype, value.shape, value.tobytes()), node)


def copied(value: np.ndarray) -> Node:
    """A constant that holds a copy of the array, which earlier traces of the same function may share."""
    trace = active_trace()
    return trace.copy(value) if trace and trace.copy else constant(np.array(value))


def from_sizes(sizes: np.ndarray, dtype: np.dtype) -> Node:
    """A node for an array of objects, each an integer or a `Size`."""
    flat = tuple(size if isinstance(size, Size) else int(size) for size in sizes.flat)
    if not any(isinstance(size, Size) for size in flat):
        return constant(np.array([size % 2**64 for size in flat], np.uint64).astype(dtype).reshape(sizes.shape))
    return _share(Node("sizes", (), sizes.shape, dtype, {"sizes": flat, "shape": sizes.shape}))


def to_sizes(node: Node) -> np.ndarray | None:
    """The inverse of `from_sizes`, if the node's elements are known."""
    if node.op == "sizes":
        return np.array(node.attrs["sizes"], object).reshape(node.attrs["shape"])
    return node.value.astype(object) if node.value is not None and node.value.size <= SMALL else None


def emit(op: str, inputs: Iterable[Node], shape: Shape, dtype: np.dtype, /, **attrs: Any) -> Node:
    check_rank(len(shape))
    node = Node(op, tuple(inputs), shape, dtype, attrs)
    if op in ("input", "scan") or attrs.get("varies") or _is_symbolic((shape, *attrs.values())):
        return _share(node)
    size = hint(node.size)
    if all(source.is_constant for source in node.inputs):
        check_array(map(hint, shape), dtype)
        if size <= SMALL and all(source.value is not None for source in node.inputs):
            with np.errstate(all="ignore"):
                return constant(apply(node, [source.value for source in node.inputs], attrs).copy())
        sources = sum(hint(source.size) for source in node.inputs)
        is_never_stored = op in MOVEMENT or op == "dequantize"  # devices read its input
        node.is_constant = is_never_stored or size <= max(sources, LARGEST_GROWN_CONSTANT)
    elif size <= SMALL and PRIMITIVES[op].folds_on_sizes and (folded := _fold_sizes(node)):
        return folded
    return _share(node)


def _is_symbolic(values: tuple[Any, ...]) -> bool:
    kinds = set(map(type, values))
    return Size in kinds or (tuple in kinds and any(_is_symbolic(each) for each in values if type(each) is tuple))


def _fold_sizes(node: Node) -> Node | None:
    if not all(source.op == "sizes" or source.value is not None for source in node.inputs):
        return None
    if not (is_integer(node.inputs[-1].dtype) and node.attrs.get("kind", "sum") in ("sum", "prod")):
        return None
    inputs = [to_sizes(source) for source in node.inputs]
    if node.op == "take":
        inputs[1] = node.inputs[1].value
    if any(value is None for value in inputs):
        return None
    result = np.asarray(REFERENCES[node.op](*inputs, **node.attrs), object)
    if any(isinstance(size, Size) and not _fits(size, node.dtype) for size in result.flat):
        return None  # a size does not wrap around, as the integer must
    return from_sizes(result.reshape([hint(size) for size in node.shape]), node.dtype)


def _fits(size: Size, dtype: np.dtype) -> bool:
    """Whether an integer type holds the size on this call."""
    return -(half := 1 << 8 * dtype.itemsize - 1) * (dtype.kind == "i") <= size.hint < half


def _key(node: Node) -> tuple[Any, ...]:
    return node.op, node.inputs, node.shape, node.dtype, *node.attrs.items()


def shared_constant(node: Node) -> Node:
    """The first that was derived in the same way from the same constants."""
    node.is_constant = True
    return _constants.setdefault(_key(node), node)


def _share(node: Node) -> Node:
    if node.is_constant:
        return shared_constant(node)
    trace = current_trace()
    if any(source.number < trace.first_number and not source.is_constant for source in node.inputs):
        raise InvalidState(_OUTSIDE)
    node.origin = trace.origin
    return node if node.attrs.get("varies") else trace.nodes.setdefault(_key(node), node)


def apply(node: Node, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> np.ndarray:
    """Run one node in numpy, whose warnings the caller has turned off. `attrs` are its own, with sizes resolved."""
    try:
        return np.asarray(REFERENCES[node.op](*inputs, **attrs)).astype(node.dtype, copy=False)
    except BAD_VALUES as error:
        raise blamed("", error) from error


def ancestors(nodes: Iterable[Node], stop_at: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The nodes and all that they depend on, inputs first."""
    seen = set(nodes)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if not stop_at(node):
            fresh = set(node.inputs) - seen
            seen |= fresh
            pending += fresh
    return sorted(seen, key=lambda node: node.number)
