"""Keeping each large constant once: finding equal ones, and freeing one that a device has in another form."""

import itertools
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import numpy as np

from ggml_py.ir import ops
from ggml_py.ir.node import SMALL, Node, constant, shared_constant
from ggml_py.ir.sizes import Shape
from ggml_py.ir.values import constant_value

_BAND = 128
_NARROW_BAND, _CACHED = 16, 1 << 25  # columns at a time, for a transposed copy of up to so many bytes
_SAMPLES = 64


class ConstantPool:
    """Exporters write tied weights twice, and each of jit's traces meets the same arrays. Both get one node."""

    def __init__(self) -> None:
        self._by_fingerprint: WeakValueDictionary[tuple[object, ...], Node] = WeakValueDictionary()

    def find(self, value: np.ndarray) -> Node | None:
        """An earlier constant with these elements, or a transpose of one."""
        if not _is_pooled(value):
            return None
        if twin := self._equal_to(value):
            return twin
        twin = self._equal_to(value.T) if value.ndim == 2 else None
        return twin and ops.swap_last_axes(twin)

    def add(self, value: np.ndarray) -> Node:
        """A new constant, for a value that nobody will change."""
        node = constant(value)
        if _is_pooled(value):
            self._by_fingerprint[_fingerprint(value)] = node
        return node

    def copy(self, value: np.ndarray) -> Node:
        """For a value that may change."""
        return self.find(value) or self.add(np.array(value))

    def _equal_to(self, value: np.ndarray) -> Node | None:
        other = self._by_fingerprint.get(_fingerprint(value))
        return other if other and _same_bits(value, constant_value(other)) else None


def _is_pooled(value: np.ndarray) -> bool:
    return value.size > SMALL and not value.dtype.hasobject and value.itemsize in (1, 2, 4, 8)


def _fingerprint(value: np.ndarray) -> tuple[object, ...]:
    return value.dtype, value.shape, value.flat[:: value.size // _SAMPLES | 1].tobytes()


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    bits = np.dtype(f"u{a.itemsize}")
    return all(np.array_equal(x.view(bits), y.view(bits)) for x, y in zip(_tiles(a), _tiles(b)))


def _tiles(value: np.ndarray) -> list[np.ndarray]:
    """Parts that stay in cache, whichever way a matrix is read."""
    if value.ndim != 2:
        return np.array_split(value, min(len(value), 1 + value.size // _BAND**3))
    rows, columns = (_BAND, _BAND**2) if value.shape[0] > value.shape[1] else (_BAND**2, _BAND)
    corners = itertools.product(range(0, value.shape[0], rows), range(0, value.shape[1], columns))
    return [value[top : top + rows, left : left + columns] for top, left in corners]


def row_major(value: np.ndarray) -> np.ndarray:
    if value.flags.c_contiguous and value.flags.aligned:
        return value
    if value.ndim < 2 or abs(value.strides[-1]) <= abs(value.strides[-2]):
        return value.copy()
    result, band = np.empty(value.shape, value.dtype), _NARROW_BAND if value.nbytes <= _CACHED else _BAND
    for start in range(0, value.shape[-1], band):
        result[..., start : start + band] = value[..., start : start + band]
    return result


def derived(
    function: Callable[..., np.ndarray], sources: Sequence[Node], shape: Shape, dtype: np.dtype, *numbers: int
) -> Node:
    """The constant `function(*sources, *numbers)`, however large. It is computed each time that it is wanted."""
    return shared_constant(Node("host", tuple(sources), shape, dtype, {"function": function, "sizes": numbers}))


def keep_as(node: Node, rebuild: Callable[[], np.ndarray]) -> None:
    """Free the constant that `node` rearranges. Should its value be wanted again, `rebuild` gives that of `node`."""
    if node.op == "transpose":
        axes = np.argsort(node.attrs["axes"])
        keep_as(node.inputs[0], lambda: rebuild().transpose(axes))
    elif node.op == "reshape":
        shape = tuple(map(int, node.inputs[0].shape))
        keep_as(node.inputs[0], lambda: rebuild().reshape(shape))
    elif node.op == "constant" and node.size > SMALL:
        node.attrs, node.value = {"rebuild": rebuild}, None


def keep_as_view(node: Node, stored: np.ndarray) -> None:
    """Let the constant that `node` rearranges be a view of this copy of `node`, so that its own memory is freed."""
    if node.op == "transpose":
        node, stored = node.inputs[0], stored.transpose(np.argsort(node.attrs["axes"]))
    if node.op == "constant" and node.size > SMALL:
        node.value = stored
