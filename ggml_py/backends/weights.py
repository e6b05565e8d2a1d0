"""Constants on a device. Each is stored once, in the layout that its readers want, and serves every trace."""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ggml_py.backends.memory import Allocation
from ggml_py.compiler.views import Buffer, View, dense_strides
from ggml_py.ir.constants import bands, fingerprint, same_bits
from ggml_py.ir.node import SMALL, Node
from ggml_py.ir.sizes import Shape
from ggml_py.ir.values import constant_value

_SAMPLE = 4096


class Sample(NamedTuple):
    """What some thousands of a constant's elements show."""

    magnitude: float  # no more than the largest absolute value
    density: float  # the share that is not zero


class _Stored(Buffer):
    """Programs keep this alive, and it keeps the constant alive, for later traces to find."""

    def __init__(self, node: Node, place: tuple[Allocation, int], sample: Sample | None) -> None:
        super().__init__(node.dtype, int(node.size), "weight", *place)
        self.node, self.sample = node, sample


class Weights:
    """A constant stays for as long as some program reads it."""

    def __init__(self, store: Callable[[np.ndarray], tuple[Allocation, int]], *, shares_host_memory: bool) -> None:
        self._store, self._shares_host_memory = store, shares_host_memory
        self._by_node: WeakValueDictionary[Node, _Stored] = WeakValueDictionary()
        self._by_shape: WeakValueDictionary[Shape, _Stored] = WeakValueDictionary()
        self._by_fingerprint: WeakValueDictionary[tuple[object, ...], _Stored] = WeakValueDictionary()

    def dense(self, node: Node) -> View:
        """The constant's elements in row-major order."""
        return View(self._by_node.get(node) or self._new(node), node.shape, dense_strides(node.shape))

    def stored(self, node: Node) -> View | None:
        """As `dense`, but only if these elements are here already."""
        # Looking at the shape first spares rebuilding a constant that was freed.
        is_here = node in self._by_node or (node.shape in self._by_shape and self._twin(constant_value(node)))
        return self.dense(node) if is_here else None

    def _new(self, node: Node) -> _Stored:
        value = constant_value(node)
        if value.size > SMALL and (twin := self._twin(value)):
            stored = _Stored(node, (twin.allocation, twin.start), twin.sample)
        else:
            value = row_major(value)
            stored = _Stored(node, self._store(value), None if self._shares_host_memory else _sampled(value))
        self._by_node[node] = self._by_shape[node.shape] = stored
        if value.size > SMALL:
            self._by_fingerprint[fingerprint(value)] = stored
            if self._shares_host_memory:
                _keep_only(node, stored.allocation.owner)
        return stored

    @staticmethod
    def sample(view: View) -> Sample:
        """Of the view's whole buffer."""
        assert isinstance(view.buffer, _Stored) and view.buffer.sample
        return view.buffer.sample

    def _twin(self, value: np.ndarray) -> _Stored | None:
        """Exporters write tied weights twice."""
        other = self._by_fingerprint.get(fingerprint(value))
        return other if other and same_bits(value, constant_value(other.node)) else None


def _sampled(value: np.ndarray) -> Sample:
    sizes = np.abs(value.ravel()[:: value.size // _SAMPLE | 1].astype(np.float32))
    return Sample(float(sizes.max(initial=0)), np.count_nonzero(sizes) / max(sizes.size, 1))


def row_major(value: np.ndarray) -> np.ndarray:
    if value.ndim != 2 or value.flags.c_contiguous:
        return np.require(value, requirements=["C", "A"])
    result = np.empty(value.shape, value.dtype)
    for source, target in zip(bands(value.T), bands(result.T)):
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
