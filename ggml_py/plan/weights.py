"""Constants on a device. Each is stored once, in the layout that its readers want, and serves every trace."""

from collections.abc import Callable

import numpy as np

from ggml_py.plan.memory import Allocation
from ggml_py.plan.views import Buffer, View, dense_strides
from ggml_py.trace.node import SMALL, Node
from ggml_py.trace.values import constant_value

_BAND = 128
_SAMPLE = 4096


class Weights:
    def __init__(self, store: Callable[[np.ndarray], tuple[Allocation, int]], *, shares_host_memory: bool) -> None:
        self._store, self._shares_host_memory = store, shares_host_memory
        self._views: dict[Node, View] = {}
        self._magnitudes: dict[Buffer, float] = {}
        self._shapes: set[tuple[int, ...]] = set()
        self._lookalikes: dict[tuple[object, ...], list[Node]] = {}

    def dense(self, node: Node) -> View:
        """The constant's elements in row-major order."""
        if node not in self._views:
            value = constant_value(node)
            twin = self._twin(node, value) if value.size > SMALL else None
            self._views[node] = self._views[twin] if twin else self._new(value)
            if self._shares_host_memory and value.size > SMALL:
                _keep_only(node, self._views[node].buffer.allocation.owner)
        return self._views[node]

    def stored(self, node: Node) -> View | None:
        """As `dense`, but only if these elements are here already."""
        if node.shape not in self._shapes:  # which spares rebuilding a constant that was freed
            return None
        return self.dense(node) if node in self._views or self._twin(node, constant_value(node)) else None

    def _new(self, value: np.ndarray) -> View:
        value = row_major(value)
        self._shapes.add(value.shape)
        buffer = Buffer(value.dtype, value.size, "weight", *self._store(value))
        if not self._shares_host_memory:
            self._magnitudes[buffer] = float(
                np.abs(value.ravel()[:: value.size // _SAMPLE | 1].astype(np.float32)).max(initial=0)
            )
        return View(buffer, value.shape, dense_strides(value.shape))

    def magnitude(self, view: View) -> float:
        """No more than the largest absolute value in the view's buffer."""
        return self._magnitudes[view.buffer]

    def _twin(self, node: Node, value: np.ndarray) -> Node | None:
        """Exporters write tied weights twice."""
        others = self._lookalikes.setdefault(fingerprint(value), [])
        for other in others:
            if other in self._views and same_bits(value, constant_value(other)):
                return other
        others.append(node)
        return None


def fingerprint(value: np.ndarray) -> tuple[object, ...]:
    return value.dtype, value.shape, value.flat[np.linspace(0, value.size - 1, 64, dtype=np.int64)].tobytes()


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    bits = np.dtype(f"u{a.itemsize}")
    return all(np.array_equal(x.view(bits), y.view(bits)) for x, y in zip(_bands(a), _bands(b)))


def _bands(value: np.ndarray) -> list[np.ndarray]:
    return [value[start : start + _BAND] for start in range(0, len(value), _BAND)]


def row_major(value: np.ndarray) -> np.ndarray:
    if value.ndim != 2 or value.flags.c_contiguous:
        return np.require(value, requirements=["C", "A"])
    result = np.empty(value.shape, value.dtype)
    for source, target in zip(_bands(value.T), _bands(result.T)):  # a band stays in cache while it is transposed
        target[...] = source
    return result


def _keep_only(node: Node, stored: np.ndarray) -> None:
    """Let the constant that `node` rearranges be a view of the stored copy, so that its own memory is freed."""
    if node.op == "transpose":
        node, stored = node.inputs[0], stored.transpose(np.argsort(node.attrs["axes"]))
    if node.op == "constant":
        node.value = stored


def keep_as(node: Node, rebuild: Callable[[], np.ndarray]) -> None:
    """Free the constant that `node` rearranges. Should its value be wanted again, `rebuild` gives that of `node`."""
    if node.op == "transpose":
        axes = np.argsort(node.attrs["axes"])
        keep_as(node.inputs[0], lambda: rebuild().transpose(axes))
    elif node.op == "reshape":
        shape = tuple(map(int, node.inputs[0].shape))
        keep_as(node.inputs[0], lambda: rebuild().reshape(shape))
    elif node.op == "constant" and node.size > SMALL:
        node.op, node.attrs, node.value = "host", {"function": rebuild, "sizes": ()}, None
