"""ggml's nodes for a plan's dispatches.

They are built once. Their sizes, strides and addresses are words in memory that we own, which two scatters bring up to
date.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ggml_py.backends.binding import Binding
from ggml_py.backends.memory import address_of, aligned
from ggml_py.compiler.plan import Dispatch
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import Dim, Size, agree, hint, same
from ggml_py.raw import checked, ffi, lib

_BUFFER, _DATA, _NE, _NB = (ffi.offsetof("struct ggml_tensor", field) // 8 for field in ("buffer", "data", "ne", "nb"))
_TYPES = {np.dtype(np.float16): "F16", np.dtype(np.int32): "I32"}
_BY_WIDTH = {1: "I8", 2: "I16", 4: "F32", 8: "I64"}
_GRAPH_BYTES = 1 << 16


def as_tensor(view: View) -> View:
    """With exactly four axes. ggml tells a layout by its strides, so an axis of size 1 has that of a dense array."""
    counts, strides = [*view.shape[::-1], 1, 1, 1, 1][:4], []
    natural: Dim = 1
    for count, stride in zip(counts, (*view.strides[::-1], 0, 0, 0, 0)):
        strides.append(natural if same(count, 1) or (same(stride, 0) and agree(count, 1)) else stride)
        natural = strides[-1] * count
    return view._replace(shape=tuple(counts[::-1]), strides=tuple(strides[::-1]))


def type_of(view: View) -> int:
    """Of a type that is never computed on or looked up by, only the width matters."""
    return getattr(lib, f"GGML_TYPE_{_TYPES.get(view.dtype) or _BY_WIDTH[view.dtype.itemsize]}")


class Tensors:
    """Those of some dispatches, which follow views that `as_tensor` gave."""

    def __init__(self, binding: Binding, dispatches: Sequence[Dispatch]) -> None:
        nbytes = (1 + sum(len(each.reads) + 6 for each in dispatches)) * (lib.ggml_tensor_overhead() + 256)
        self._words = np.empty(nbytes // 8 + 64, np.int64)
        self._base, self.binding = self._words.ctypes.data, binding
        memory = ffi.cast("void *", aligned(self._base))
        self.context = ffi.gc(checked.ggml_init((nbytes, memory, True)), lib.ggml_free)
        self._size_words: list[tuple[int, int]] = []
        self._address_words: list[tuple[int, int, int]] = []
        self._tables: tuple[np.ndarray, np.ndarray] | None = None

    def new(self, view: View) -> Any:
        return self.place(lib.ggml_new_tensor_1d(self.context, type_of(view), 1), view)

    def place(self, tensor: Any, view: View) -> Any:
        """Make a tensor or a node follow a view."""
        word, itemsize = (address_of(tensor) - self._base) // 8, view.dtype.itemsize
        self._track(word + _NE, view.shape[::-1])
        self._track(word + _NB, [stride * itemsize for stride in view.strides[::-1]])
        self._address_words.append((word, self.binding.buffer(view.buffer), self.binding.offset(view)))
        tensor.view_src, tensor.view_offs = ffi.NULL, 0
        return tensor

    def _track(self, first_word: int, sizes: Iterable[Dim]) -> None:
        for word, size in enumerate(sizes, first_word):
            self._words[word] = hint(size)
            if isinstance(size, Size):
                self._size_words.append((word, self.binding.size(size)))

    def graph(self, nodes: Sequence[Any]) -> Any:
        return _graph_in(self.context, nodes)

    def refresh(self) -> None:
        if self._tables is None:
            self._tables = _columns(self._size_words, 2), _columns(self._address_words, 3)
        binding, ((size_words, sizes), (words, buffers, offsets)) = self.binding, self._tables
        self._words[size_words] = binding.sizes[sizes]
        self._words[words + _DATA] = binding.tensor_data[buffers] + binding.sizes[offsets]
        self._words[words + _BUFFER] = binding.tensor_buffers[buffers]


def _columns(rows: Sequence[tuple[int, ...]], count: int) -> np.ndarray:
    return np.array(rows, np.int64).reshape(-1, count).T.copy()


def _graph_in(context: Any, nodes: Sequence[Any]) -> Any:
    graph = checked.ggml_new_graph_custom(context, len(nodes), False)
    for node in nodes:
        node.flags |= lib.GGML_TENSOR_FLAG_COMPUTE
        lib.ggml_graph_add_node(graph, node)
    return graph


def lone_graph(nodes: Sequence[Any]) -> Any:
    """Of a few nodes. It frees itself."""
    context = checked.ggml_init((_GRAPH_BYTES, ffi.NULL, True))
    return ffi.gc(_graph_in(context, nodes), lambda _: lib.ggml_free(context))
