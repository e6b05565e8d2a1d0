"""Weights in the blocked layouts that oneDNN's kernels read. Each is packed once, and the original is let go."""

from contextlib import suppress
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from ggml_py.backends.host_memory import Slabs, holding
from ggml_py.backends.memory import Allocation
from ggml_py.backends.onednn import matmul
from ggml_py.backends.onednn.library import DST, SRC, Handle, Unimplemented
from ggml_py.backends.onednn.openmp import FullTeams
from ggml_py.backends.onednn.primitives import Descriptor, Engine, Primitive, Runnable, describe
from ggml_py.backends.pages import let_go_of_pages
from ggml_py.backends.weights import keep_as
from ggml_py.busy import busy
from ggml_py.ir.node import Node
from ggml_py.ir.values import constant_value

_REMEMBERED_PACKINGS = 16


class _Layouts(list[Handle]):
    """Those in use for weights of one shape. Each refers to the list, which so lasts as long as any is in use."""

    def add(self, layout: Handle) -> Handle:
        self.append(layout)
        layout.family = self
        return layout


class Packer:
    def __init__(self, engine: Engine) -> None:
        """`engine` is its own, since it packs while other threads run."""
        self._engine = engine
        self._layouts: WeakValueDictionary[object, _Layouts] = WeakValueDictionary()
        self._packed: WeakKeyDictionary[Node, dict[int | None, tuple[Handle, Allocation]]] = WeakKeyDictionary()
        self._packings: dict[object, tuple[Primitive, Handle, Handle]] = {}
        self._slabs = Slabs()

    def primitive(self, engine: Engine, descriptor: Descriptor) -> tuple[Runnable, Handle]:
        """With the layout of its weights: one that is in use already, unless that would be slow for these sizes."""
        open_layout = next(each for each in descriptor.arguments if isinstance(each, tuple) and each[-1] is None)
        known = self._layouts.setdefault((descriptor.kind, open_layout, _window(descriptor)), _Layouts())
        if descriptor.kind == "inner_product_forward":
            with suppress(Unimplemented):
                layout = known[0] if known else known.add(matmul.layout_for(engine, descriptor))
                if (product := matmul.best_for(engine, descriptor, layout)).is_fast:
                    return product, layout
        for layout in known:
            with suppress(Unimplemented):
                if (primitive := Primitive(engine, descriptor, layout)).is_fast:
                    return primitive, layout
        primitive = Primitive(engine, descriptor)
        chosen = primitive.weights_layout()
        for layout in known:
            if engine.library.c.dnnl_memory_desc_equal(layout, chosen):
                return primitive, layout
        return primitive, known.add(chosen)

    def address(self, weights: Node, layout: Handle) -> int:
        """It holds for as long as `weights` lives."""
        copies = self._packed.setdefault(weights, {})
        if layout.value not in copies:
            copies[layout.value] = layout, self._pack(weights, layout)
        return copies[layout.value][1].address

    def _packing(self, source: Handle, target: Handle) -> Primitive:
        """Layers repeat a few shapes."""
        if (key := (source.value, target.value)) not in self._packings:
            if len(self._packings) == _REMEMBERED_PACKINGS:
                self._packings.clear()
            self._packings[key] = _reorder(self._engine, source, target), source, target  # so no address comes back
        return self._packings[key][0]

    def _pack(self, weights: Node, layout: Handle) -> Allocation:
        engine, value = self._engine, constant_value(weights)
        if not value.flags.aligned or not value.T.flags.c_contiguous:
            value = np.require(value, requirements=["C", "A"])
        packed, shape, dtype = holding(self._slabs.take(engine.nbytes(layout))), value.shape, value.dtype
        with FullTeams(engine.library.openmp):
            self._packing(_described(engine, value), layout).at(packed.address, value.ctypes.data)()

        def unpack() -> np.ndarray:
            plain, library = np.empty(shape, dtype), engine.library
            with busy(), FullTeams(library.openmp):
                own = Engine(library, min(engine.threads, library.openmp.most_threads()))  # any thread may ask
                _reorder(own, layout, _described(own, plain)).at(plain.ctypes.data, packed.address)()
            return plain

        if engine.library.holds(layout, dtype):
            keep_as(weights, unpack)
        let_go_of_pages(value)
        return packed


def _reorder(engine: Engine, source: Handle, target: Handle) -> Primitive:
    return Primitive(engine, Descriptor("reorder", (source, target), (DST, SRC)))


def _described(engine: Engine, array: np.ndarray) -> Handle:
    strides = tuple(max(stride // array.itemsize, 1) for stride in array.strides)
    return describe(engine.library, array.dtype, array.shape, strides)


def _window(descriptor: Descriptor) -> object:
    """A convolution's strides and dilations, which have a say in the best layout."""
    return descriptor.arguments[6:8]
