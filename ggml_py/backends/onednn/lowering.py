"""The nodes that oneDNN runs better than ggml, each with the chain of elementwise nodes that follows it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggml_py.backends.ggml.integers import in_floats, widens_bytes
from ggml_py.backends.ggml.lowering import CpuLowering, in_rows
from ggml_py.backends.ggml.repacking import Repacker
from ggml_py.backends.numpy.kernels import cast
from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.attention import attend, matrices
from ggml_py.backends.onednn.chains import Chains, Link
from ggml_py.backends.onednn.layers import Layers
from ggml_py.backends.onednn.layouts import Layout, dense_layout, is_plain, strided_layout
from ggml_py.backends.onednn.makers import Makers
from ggml_py.backends.onednn.pooling import pool
from ggml_py.backends.onednn.primitives import Descriptor
from ggml_py.backends.onednn.watch import Watch
from ggml_py.backends.weights import Weights
from ggml_py.compiler.costs import multiply_adds
from ggml_py.compiler.lowering import Faults
from ggml_py.compiler.plan import Plan
from ggml_py.compiler.simplify import FLOAT32
from ggml_py.compiler.steps import AddressStep, CallStep
from ggml_py.compiler.views import Order, View, merge_views, new_view
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.reference import ELEMENTWISE
from ggml_py.ir.sizes import Dim, Size, hint, same
from ggml_py.ir.values import symbols_in

# Below these, a kernel, and another for each new shape, cost more than oneDNN saves.
SMALLEST_PRODUCT = 1 << 19  # multiply-adds of one without weights
_IN_GGML = {*dnnl.BINARY, "negative"}
SMALLEST_PASS = 1 << 7  # elements of a copy, a norm or an elementwise chain
_COST_OF_VARYING = 32  # times as many, if their number varies


class OneDnnLowering(CpuLowering):
    def __init__(self, makers: Makers, repacker: Repacker, weights: Weights, plan: Plan) -> None:
        super().__init__(repacker, weights, plan)
        self._makers, library = makers, makers.engine.library
        own = [node for node in plan.nodes if node in plan.placement.on_device]
        self.takes_risks = plan.arithmetic != "plain"
        self._chains = Chains(own, self.readers, plan.unfused, library, takes_risks=self.takes_risks)
        self._watch = Watch(library)
        self._pending: dict[Node, tuple[list[Node], Callable[[], bool]]] = {}  # by the chain's last node
        narrows = plan.arithmetic == "half" and library.has_bfloat16
        self._layers = Layers(self, set(own).difference(plan.wide) if narrows else ())
        self._converted: dict[View, View] = {}
        self._copies: dict[tuple[View, Order], View] = {}

    def compute(self, node: Node) -> None:
        """A chain's step comes at its last node, when all its operands are there."""
        if node.dtype == FLOAT32 and widens_bytes(node):
            levels = self.view(node.inputs[0])
            self.views[node] = self.converted(levels, FLOAT32, levels.order)
        elif node not in self._chains.taken and not self._start_chain(node):
            super().compute(node)
        elif node in self._pending:
            nodes, add_step = self._pending.pop(node)
            self.origin = nodes[0].origin
            if not add_step():
                self._do_without(nodes)

    def _do_without(self, nodes: list[Node]) -> None:
        """For a chain that oneDNN has no kernel for."""
        if len(nodes) > 1 and nodes[0].op not in ELEMENTWISE:
            self._chains.release(nodes)
            for each in nodes:
                self.compute(each)
        elif nodes[0].op.startswith("byte_"):
            for each in in_floats(nodes[0]):
                self.compute(each)
            self.views[nodes[0]] = self.view(each)
        else:
            for each in nodes:
                super().compute(each)

    def converted(self, view: View, dtype: np.dtype, order: Order | None) -> View:
        """Dense in this order, and of this type."""
        if (view := self.dense(view, order)).dtype == dtype:
            return view
        if view not in self._converted:
            converted = self._converted[view] = new_view(dtype, view.shape, order)
            layouts = tuple(dense_layout(each.dtype, (view.size,)) for each in (view, converted))
            descriptor = Descriptor("reorder", layouts, (dnnl.DST, dnnl.SRC))
            if not (self.is_worth_a_pass(view.size) and self.run("cast", descriptor, [view], converted)):
                self.add(CallStep("numpy cast", [view], converted, cast))
        return self._converted[view]

    def faults(self) -> Faults:
        return self._watch

    def _start_chain(self, node: Node) -> bool:
        if layer := self._layers.start(node, self._chains):
            return self._defer([node], *layer)
        for link in self._chains.heads.get(node, ()) if self.is_worth_a_pass(node.size) else ():
            if link.source in self._chains.taken and link.source not in self.views:
                continue
            source = self.view(link.source)
            channels = [axis for axis in source.order if not same(source.shape[axis], 1)][-1]
            if link.suits(channels) and is_plain(source) and self._chains.taken.isdisjoint(link.nodes):
                links = [link, *self._chains.after(link.last, channels)]
                if len(links) > 1 or any(each.name not in _IN_GGML for each in links):
                    return self._defer([], links, functools.partial(self._pass, source, channels, links))
        return False

    @staticmethod
    def is_worth_a_pass(size: Dim) -> bool:
        return hint(size) >= SMALLEST_PASS * (_COST_OF_VARYING if isinstance(size, Size) else 1)

    def _defer(self, root: list[Node], links: list[Link], add_step: Callable[[], bool]) -> bool:
        nodes = root + [node for link in links for node in link.nodes]
        self._chains.taken.update(nodes)
        self._pending[nodes[-1]] = nodes, add_step
        return True

    def _pass(self, source: View, channels: int, links: list[Link]) -> bool:
        """A chain by itself, as the post-ops of a multiplication by 1 unless it starts with a binary link."""
        out = new_view(links[-1].last.dtype, source.shape, source.order)
        width = source.shape[channels]
        has_channels = any(link.operand and not link.is_residual and not same(link.operand.size, 1) for link in links)
        result = dense_layout(out.dtype, (source.size // width, width) if has_channels else (1, 1, source.size))
        one = Link("multiply", links[0].source, links[0].nodes, operand=ops.scalar(1, FLOAT32))
        ((name, operand), *post_ops), reads = self.post_ops([one] * (not links[0].operand) + links, out, result)
        arguments = dnnl.BINARY[name], result._replace(dtype=FLOAT32), operand, result
        descriptor = Descriptor("binary", arguments, (dnnl.DST, dnnl.SRC, dnnl.SRC_1), tuple(post_ops))
        return self.finish(None, links, descriptor, [self.dense(source, source.order), *reads], out)

    def residual(self, operand: Node, out: View) -> View:
        return self.dense(self.view(operand).broadcast(out.shape), out.order)

    def post_ops(self, links: Sequence[Link], out: View, result: Layout) -> tuple[tuple[Any, ...], list[View]]:
        """And their operands. `result` is `out` as the primitive sees it, with the channels on axis 1."""
        post_ops: list[Any] = []
        reads = []
        for link in links:
            post_ops += link.post_ops
            if link.operand and link.is_residual:
                reads.append(self.residual(link.operand, out))
                post_ops.append((link.name, result._replace(dtype=FLOAT32)))
            elif link.operand:
                reads.append(self.dense(self.view(link.operand)))
                post_ops.append(
                    (link.name, dense_layout(FLOAT32, (1, link.operand.size, *[1] * (len(result.shape) - 2))))
                )
        return tuple(post_ops), reads

    def finish(
        self,
        root: Node | None,
        links: list[Link],
        descriptor: Descriptor,
        reads: list[View],
        out: View,
        packed: Node | None = None,
        *,
        risky: bool = False,
    ) -> bool:
        what = " + ".join(([root.op] if root else []) + [link.name for link in links])
        if not self.run(what, descriptor, reads, out, packed, risky=risky or any(link.risky for link in links)):
            return False
        self.views[links[-1].last if links else root] = out  # type: ignore[index]
        return True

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
        """Add a step of one primitive, if oneDNN has a kernel for it."""
        symbols, packer, watch = symbols_in(descriptor), self._makers.packer, self._watch
        if not (make := self._makers.find(descriptor, symbols, packs=bool(packed))):
            return False
        if packed:
            packer.address(packed, make(tuple(map(hint, symbols)))[1])

        def prepare(addresses: Sequence[int], sizes: tuple[int, ...]) -> Callable[[], object]:
            primitive, layout = make(sizes)
            weights = [packer.address(packed, layout)] if packed else []
            calls = primitive.at(addresses[0], *weights, *addresses[1:])
            return watch.around(calls, primitive.threads) if risky else calls

        self.add(AddressStep(f"oneDNN {what}", reads, out, prepare, symbols))
        return True

    def dense(self, view: View, order: Order | None = None) -> View:
        """A residual block's input is wanted twice."""
        key = view, order or tuple(range(view.ndim))
        if key not in self._copies:
            self._copies[key] = super().dense(view, order)
        return self._copies[key]

    def matmul(self, node: Node) -> bool:
        work = multiply_adds(node)
        is_small = hint(work) < (SMALLEST_PRODUCT if isinstance(node.inputs[1].size, Size) else SMALLEST_PRODUCT >> 6)
        is_decoding = same(node.shape[-2], 1) and isinstance(node.inputs[1].size, Size)  # each call has new sizes
        if node.inputs[1].is_constant or is_small or is_decoding:
            return super().matmul(node)
        a, b = (matrices(self, self.view(each), node.shape[:-2]) for each in node.inputs)
        a, out = a if is_plain(a) else self.dense(a), self.output(node)
        layouts = strided_layout(a), strided_layout(b), None, dense_layout(FLOAT32, node.shape)
        descriptor = Descriptor("matmul", layouts, (dnnl.DST, dnnl.SRC, dnnl.WEIGHTS))
        return self.run("matmul", descriptor, [a, b], out) or super().matmul(node)

    def copy(self, source: View, target: View) -> None:
        views = merge_views([source, target], target.order)
        transposes = not in_rows([source, target], target) and all(map(is_plain, views)) and views[0].ndim <= 6
        scatters = views[1].ndim and not same(views[1].strides[-1], 1)  # oneDNN divides by zero on a long such row
        if transposes and not scatters and source.dtype.name in dnnl.TYPES and self.is_worth_a_pass(source.size):
            descriptor = Descriptor("reorder", tuple(map(strided_layout, views)), (dnnl.DST, dnnl.SRC))
            if source.dtype != np.int32 and self.run("copy", descriptor, [source], target):
                return
        super().copy(source, target)

    def pool(self, node: Node) -> bool:
        return pool(self, node)

    def attention(self, node: Node) -> bool:
        return attend(self, self._makers, node) or super().attention(node)
