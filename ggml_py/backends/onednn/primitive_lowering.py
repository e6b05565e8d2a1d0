"""Adding one of oneDNN's primitives to a plan, with its post-ops, and the copies and conversions around it."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from ggml_py.backends.ggml.lowering import CpuLowering, in_rows
from ggml_py.backends.numpy.kernels import add_in_numpy
from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.cache import Family, PrimitiveCache
from ggml_py.backends.onednn.engine import PrimitiveKernel
from ggml_py.backends.onednn.layouts import Layout, dense_layout, is_plain, strided_layout
from ggml_py.backends.onednn.post_ops import PostOp
from ggml_py.backends.onednn.primitives import Descriptor
from ggml_py.backends.weights import WeightStore
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.rewriting import unmoved
from ggml_py.compiler.target import PlacedGraph
from ggml_py.compiler.views import Order, View, merge_views, new_view
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import Dim, Size, hint, same
from ggml_py.ir.values import sizes_in

# Below these, a kernel, and another for each new shape, cost more than oneDNN saves.
FEWEST_ELEMENTS = 1 << 7  # of a copy, a norm, or post-ops without a root
_COST_OF_VARYING = 32  # times as many, if their number varies

Shared = TypeVar("Shared")


class PrimitiveLowering(CpuLowering):
    def __init__(self, graph: PlacedGraph, primitives: PrimitiveCache, store: WeightStore) -> None:
        super().__init__(graph)
        self.primitives, self._store = primitives, store
        self.takes_risks = graph.mode < Mode.SAFE
        self.unwidened: dict[Node, View] = {}  # the bytes of casts to float32
        self._shared: dict[Hashable, Any] = {}
        self._converted: dict[View, View] = {}
        self._copies: dict[tuple[View, Order], View] = {}

    def shared(self, key: Hashable, candidate: Shared) -> Shared:
        """The first that was offered for this key."""
        return self._shared.setdefault(key, candidate)

    def family(self, descriptor: Descriptor, sizes: tuple[Size, ...], *, packs: bool = False) -> Family | None:
        """None if oneDNN has no kernel for it."""
        family = self.shared((descriptor, sizes), Family(descriptor, sizes, packs))
        return family if self.primitives.has_fast_kernel(family) else None

    def is_stored_row_major(self, weights: Node) -> bool:
        """For this plan or an earlier one, as an embedding is. Packing such weights would take a second copy."""
        return (weights, None) in self.weight_buffers or self._store.has(weights)

    def run(
        self,
        what: str,
        descriptor: Descriptor,
        reads: list[View],
        out: View,
        packed: Node | None = None,
        *,
        risky: bool = False,
    ) -> bool:
        """Add a dispatch of one primitive, if oneDNN has a kernel for it."""
        if not (family := self.family(descriptor, sizes_in(descriptor), packs=bool(packed))):
            return False
        if risky:
            reads = [*reads, self.range_report()]
        self.add(PrimitiveKernel(family, packed, risky), reads, out, f"oneDNN {what}")
        return True

    def view(self, node: Node) -> View:
        """Bytes are widened only for a reader that cannot do so itself."""
        if (source := unmoved(node)) in self.unwidened and source not in self.views:
            levels = self.unwidened[source]
            self.views[source] = self.converted(levels, FLOAT32, levels.order)
        return super().view(node)

    def as_stored(self, node: Node) -> View:
        return self.unwidened.get(node) or self.view(node)

    def residual(self, operand: Node, out: View) -> View:
        return self.dense(self.as_stored(operand).broadcast(out.shape), out.order)

    def describe(self, post_ops: Sequence[PostOp], out: View, result: Layout) -> tuple[tuple[Any, ...], list[View]]:
        """As a descriptor lists them, and their operands.

        `result` is `out` as the primitive sees it, with the channels on axis 1.
        """
        entries: list[Any] = []
        reads = []
        for post_op in post_ops:
            if post_op.operand is None:
                entries += post_op.eltwise
            elif post_op.is_residual:
                reads.append(self.residual(post_op.operand, out))
                entries.append((post_op.name, result._replace(dtype=reads[-1].dtype)))
            else:
                reads.append(self.dense(self.view(post_op.operand)))
                shape = (1, post_op.operand.size) + (1,) * (len(result.shape) - 2)
                entries.append((post_op.name, dense_layout(FLOAT32, shape)))
        return tuple(entries), reads

    def finish(
        self,
        root: Node | None,
        post_ops: list[PostOp],
        descriptor: Descriptor,
        reads: list[View],
        out: View,
        packed: Node | None = None,
        *,
        risky: bool = False,
    ) -> bool:
        """Add the dispatch of a root and its post-ops, if oneDNN has a kernel for it. `out` is then their result."""
        names = [post_op.name for post_op in post_ops]
        what = " + ".join([root.op, *names] if root else names)
        risky = risky or any(post_op.risky for post_op in post_ops)
        if not self.run(what, descriptor, reads, out, packed, risky=risky):
            return False
        last = post_ops[-1].last if post_ops else root
        assert last
        self.views[last] = out
        return True

    @staticmethod
    def is_worth_a_primitive(size: Dim) -> bool:
        return hint(size) >= FEWEST_ELEMENTS * (_COST_OF_VARYING if isinstance(size, Size) else 1)

    def converted(self, view: View, dtype: np.dtype, order: Order | None) -> View:
        """Dense in this order, and of this type."""
        if (view := self.dense(view, order)).dtype == dtype:
            return view
        if view not in self._converted:
            converted = self._converted[view] = new_view(dtype, view.shape, order)
            layouts = tuple(dense_layout(each.dtype, (view.size,)) for each in (view, converted))
            descriptor = Descriptor("reorder", layouts, (dnnl.DST, dnnl.SRC))
            if not (self.is_worth_a_primitive(view.size) and self.run("cast", descriptor, [view], converted)):
                add_in_numpy(self, "cast", {}, [view], converted)
        return self._converted[view]

    def dense(self, view: View, order: Order | None = None) -> View:
        """A residual block's input is wanted twice."""
        key = view, order or tuple(range(view.ndim))
        if key not in self._copies:
            self._copies[key] = super().dense(view, order)
        return self._copies[key]

    def copy(self, source: View, target: View) -> None:
        views = merge_views([source, target], target.order)
        transposes = not in_rows([source, target], target) and all(map(is_plain, views)) and views[0].ndim <= 6
        scatters = views[1].ndim and not same(views[1].strides[-1], 1)  # oneDNN divides by zero on a long such row
        if transposes and not scatters and source.dtype.name in dnnl.TYPES and self.is_worth_a_primitive(source.size):
            descriptor = Descriptor("reorder", tuple(map(strided_layout, views)), (dnnl.DST, dnnl.SRC))
            if source.dtype != np.int32 and self.run("copy", descriptor, [source], target):
                return
        super().copy(source, target)
