"""The nodes that oneDNN runs better than ggml, each with the chain of elementwise nodes that follows it."""

import functools
from collections.abc import Callable

from ggml_py.backends.ggml.integers import in_floats, widens_bytes
from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.attention import attend, matrices
from ggml_py.backends.onednn.cache import PrimitiveCache
from ggml_py.backends.onednn.chains import Chains, Link
from ggml_py.backends.onednn.layers import Layers
from ggml_py.backends.onednn.layouts import dense_layout, is_plain, strided_layout
from ggml_py.backends.onednn.pooling import pool
from ggml_py.backends.onednn.primitive_lowering import PrimitiveLowering
from ggml_py.backends.onednn.primitives import Descriptor
from ggml_py.backends.weights import WeightStore
from ggml_py.compiler.costs import multiply_adds
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.target import PlacedGraph
from ggml_py.compiler.views import View, new_view
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.reference import ELEMENTWISE
from ggml_py.ir.sizes import Size, hint, same

# Below these, a kernel, and another for each new shape, cost more than oneDNN saves.
SMALLEST_PRODUCT = 1 << 19  # multiply-adds of one without weights
_IN_GGML = {*dnnl.BINARY, "negative"}


class OneDnnLowering(PrimitiveLowering):
    def __init__(self, graph: PlacedGraph, primitives: PrimitiveCache, store: WeightStore) -> None:
        super().__init__(graph, primitives, store)
        library, own = primitives.team.library, [node for node in graph.nodes if node in graph.placement.on_device]
        self._chains = Chains(own, self.readers, graph.unfused, library, takes_risks=self.takes_risks)
        self._pending: dict[Node, tuple[list[Node], Callable[[], bool]]] = {}  # by the chain's last node
        halves = graph.mode == Mode.HALF and library.has_bfloat16
        self._layers = Layers(self, set(own).difference(graph.wide) if halves else ())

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

    def pool(self, node: Node) -> bool:
        return pool(self, node)

    def attention(self, node: Node) -> bool:
        return attend(self, node) or super().attention(node)
