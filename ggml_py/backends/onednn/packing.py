"""Weights in the blocked layouts that oneDNN's kernels read. Each is packed once, and the original is let go."""

from contextlib import suppress
from weakref import WeakValueDictionary

import numpy as np

from ggml_py.backends.host_memory import holding
from ggml_py.backends.memory import Allocation
from ggml_py.backends.onednn import matmul
from ggml_py.backends.onednn.library import DST, SRC, Handle, Library, Unimplemented
from ggml_py.backends.onednn.openmp import FullTeams
from ggml_py.backends.onednn.primitives import Descriptor, Lane, Primitive, Runnable, Team, describe
from ggml_py.backends.weights import WeightStore
from ggml_py.busy import busy
from ggml_py.core.weight_memory import Slabs, let_go_of_pages
from ggml_py.ir.constants import keep_as, row_major
from ggml_py.ir.node import Node
from ggml_py.ir.values import constant_value

_REMEMBERED_PACKINGS = 16
_BYTES_FOR_THREADS = 1 << 19
_WORTH_FREEING = 1 << 16  # bytes: unpacking for another reader takes a kernel of its own


class _Layouts(list[Handle]):
    """Those in use for weights of one shape. Each refers to the list, which so lasts as long as any is in use."""

    def add(self, layout: Handle) -> Handle:
        self.append(layout)
        layout.family = self
        return layout


LayoutsInUse = WeakValueDictionary[object, _Layouts]


class Packer:
    def __init__(self, team: Team, store: WeightStore, layouts: LayoutsInUse) -> None:
        self._team, self._store, self._lane = team, store, Lane(team.library)
        self._layouts = layouts  # teams of any size share these, and so the packed weights
        self._packings: dict[object, tuple[Primitive, Handle, Handle]] = {}
        self._slabs = Slabs()

    def primitive(self, descriptor: Descriptor) -> tuple[Runnable, Handle]:
        """With the layout of its weights: one that is in use already, unless that would be slow for these sizes."""
        team = self._team
        open_layout = next(each for each in descriptor.arguments if isinstance(each, tuple) and each[-1] is None)
        known = self._layouts.setdefault((descriptor.kind, open_layout, _window(descriptor)), _Layouts())
        if descriptor.kind == "inner_product_forward":
            with suppress(Unimplemented):
                layout = known[0] if known else known.add(matmul.layout_for(team, descriptor))
                if (best := matmul.best_for(team, descriptor, layout)).is_fast:
                    return best, layout
        for layout in known:
            with suppress(Unimplemented):
                if (primitive := Primitive(team, descriptor, layout)).is_fast:
                    return primitive, layout
        primitive = Primitive(team, descriptor)
        chosen = primitive.weights_layout()
        for layout in known:
            if team.library.c.dnnl_memory_desc_equal(layout, chosen):
                return primitive, layout
        return primitive, known.add(chosen)

    def packed(self, weights: Node, layout: Handle) -> Allocation:
        return self._store.get(weights, layout.value, lambda _: self._pack(weights, layout))

    def _packing(self, source: Handle, target: Handle) -> Primitive:
        """Layers repeat a few shapes."""
        if (key := (source.value, target.value)) not in self._packings:
            if len(self._packings) == _REMEMBERED_PACKINGS:
                self._packings.clear()
            self._packings[key] = _reorder(self._team, source, target), source, target  # so no address comes back
        return self._packings[key][0]

    def _pack(self, weights: Node, layout: Handle) -> Allocation:
        team, value = self._team, constant_value(weights)
        if not (value.flags.aligned and value.flags.f_contiguous):
            value = row_major(value)
        packed = holding(memory := self._slabs.take(team.library.c.dnnl_memory_desc_get_size(layout)))
        packed.owner = packed.owner, layout  # whose address is the store's key, and so must not come back
        shape, dtype = value.shape, value.dtype
        keeps_type = team.library.holds(layout, dtype)
        is_small = value.nbytes < _BYTES_FOR_THREADS  # numpy is then done before oneDNN has made its kernel
        if not (is_small and keeps_type and _packed_by_numpy(team.library, value, layout, memory)):
            with FullTeams(team.library.openmp):
                self._packing(_described(team, value), layout).at(self._lane, packed.address, value.ctypes.data)()

        def unpack() -> np.ndarray:
            plain, library = np.empty(shape, dtype), team.library
            with busy(), FullTeams(library.openmp):
                own = Team(library, min(team.threads, library.openmp.most_threads()))  # any thread may ask
                _reorder(own, layout, _described(own, plain)).at(Lane(library), plain.ctypes.data, packed.address)()
            return plain

        if value.nbytes > _WORTH_FREEING and keeps_type:
            keep_as(weights, unpack)
        let_go_of_pages(value)
        return packed


def _packed_by_numpy(library: Library, value: np.ndarray, layout: Handle, memory: np.ndarray) -> bool:
    """It knows float32 in blocks of the first axis, as convolutions take it. Bytes come with sums to correct them."""
    if value.dtype != np.float32:
        return False
    (outer, *others), blocks = library.blocking(layout, value.ndim)
    if [axis for axis, _ in blocks] != [0]:
        return False
    block, inner = blocks[0][1], value.shape[1:]
    whole, rest = divmod(len(value), block)
    strides = [stride * value.itemsize for stride in (outer, 1, *others)]
    packed = np.ndarray((whole + bool(rest), block, *inner), value.dtype, memory, 0, strides)
    if memory.nbytes > value.nbytes:
        memory.fill(0)
    packed[:whole] = value[: whole * block].reshape(whole, block, *inner)
    packed[whole:, :rest] = value[whole * block :]
    return True


def _reorder(team: Team, source: Handle, target: Handle) -> Primitive:
    is_small = team.library.c.dnnl_memory_desc_get_size(target) < _BYTES_FOR_THREADS
    return Primitive(team, Descriptor("reorder", (source, target), (DST, SRC), alone=is_small))


def _described(team: Team, array: np.ndarray) -> Handle:
    strides = tuple(max(stride // array.itemsize, 1) for stride in array.strides)
    return describe(team.library, array.dtype, array.shape, strides)


def _window(descriptor: Descriptor) -> object:
    """A convolution's strides and dilations, which have a say in the best layout."""
    return descriptor.arguments[6:8]
