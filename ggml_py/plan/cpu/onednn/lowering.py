"""The nodes that oneDNN runs better than ggml, each with the chain of elementwise nodes that follows it."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ggml_py.plan.costs import multiply_adds
from ggml_py.plan.cpu.calls import zeroing
from ggml_py.plan.cpu.lowering import CpuLowering, in_rows
from ggml_py.plan.cpu.onednn import library as dnnl
from ggml_py.plan.cpu.onednn.attention import attend, matrices
from ggml_py.plan.cpu.onednn.chains import Chains, Link, is_per_channel
from ggml_py.plan.cpu.onednn.layouts import Layout, dense_layout, is_plain, strided_layout
from ggml_py.plan.cpu.onednn.packing import Makers, Packer
from ggml_py.plan.cpu.onednn.primitives import Recipe
from ggml_py.plan.cpu.onednn.watch import Watch
from ggml_py.plan.cpu.repacking import Repacker
from ggml_py.plan.lowering import Faults
from ggml_py.plan.placement import Placement
from ggml_py.plan.quantized import narrow_weights_of
from ggml_py.plan.rewriting import unmoved
from ggml_py.plan.simplify import FLOAT32
from ggml_py.plan.steps import AddressStep
from ggml_py.plan.target import Arithmetic
from ggml_py.plan.views import Buffer, Order, View, channels_last, merge_views, new_view
from ggml_py.plan.weights import Weights
from ggml_py.trace import ops
from ggml_py.trace.node import Node
from ggml_py.trace.sizes import Dim, Size, ceil_div, divides, hint, product, same
from ggml_py.trace.values import symbols_in

# Below these, a kernel, and another for each new shape, cost more than oneDNN saves.
SMALLEST_WEIGHTS = 1 << 12  # elements of a product's
SMALLEST_PRODUCT = 1 << 19  # multiply-adds of one without weights
_FEW_ROWS = 8
_ROW_STEP = 4
_IN_GGML = {*dnnl.BINARY, "negative"}
_LARGEST_WINDOW = 256  # of a pool: its kernel is unrolled, and sums in float32
SMALLEST_PASS = 1 << 7  # elements of a copy, a norm or an elementwise chain
_COST_OF_VARYING = 32  # times as many, if their number varies


class OneDnnLowering(CpuLowering):
    def __init__(
        self,
        packer: Packer,
        repacker: Repacker,
        weights: Weights,
        nodes: Sequence[Node],
        placement: Placement,
        kept: Collection[Node],
        arithmetic: Arithmetic,
    ) -> None:
        super().__init__(repacker, weights, nodes, placement, kept)
        self._packer, self._makers = packer, Makers(packer)
        own = [node for node in nodes if node in placement.on_device]
        self._takes_risks = arithmetic != "plain"
        self._chains = Chains(own, self.readers, kept, packer.engine.library, takes_risks=self._takes_risks)
        self._watch = Watch(packer.engine.library)
        self._pending: dict[Node, tuple[list[Node], Callable[[], bool]]] = {}  # by the chain's last node
        self._results = {unmoved(node) for node in kept}
        self._cleared: set[Buffer] = set()  # whose spare rows hold ordinary numbers
        self._copies: dict[tuple[View, Order], View] = {}

    def compute(self, node: Node) -> None:
        """A chain's step comes at its last node, when all its operands are there."""
        if node not in self._chains.taken and not self._start_chain(node):
            super().compute(node)
        elif node in self._pending:
            nodes, add_step = self._pending.pop(node)
            self.origin = nodes[0].origin
            for each in () if add_step() else nodes:
                super().compute(each)

    def faults(self) -> Faults:
        return self._watch

    def _start_chain(self, node: Node) -> bool:
        if root := self._root(node):
            method, channels = root
            links = self._chains.after(node, channels)
            if node.op == "normalize":
                links = _scale_and_shift(links)
            return self._defer([node], links, functools.partial(method, node, links))
        for link in self._chains.heads.get(node, ()) if _is_worth_a_pass(node.size) else ():
            if link.source in self._chains.taken and link.source not in self.views:
                continue
            source = self.view(link.source)
            channels = [axis for axis in source.order if not same(source.shape[axis], 1)][-1]
            if link.suits(channels) and is_plain(source) and self._chains.taken.isdisjoint(link.nodes):
                links = [link, *self._chains.after(link.last, channels)]
                if len(links) > 2 or any(each.name not in _IN_GGML for each in links):
                    return self._defer([], links, functools.partial(self._pass, source, channels, links))
        return False

    def _defer(self, root: list[Node], links: list[Link], add_step: Callable[[], bool]) -> bool:
        nodes = root + [node for link in links for node in link.nodes]
        self._chains.taken.update(nodes)
        self._pending[nodes[-1]] = nodes, add_step
        return True

    def _root(self, node: Node) -> tuple[Callable[[Node, list[Link]], bool], int] | None:
        """The method for a node that takes post-ops, and the axis of its channels."""
        if node.dtype != FLOAT32:
            return None
        if node.op == "conv" and node.ndim <= 5 and node.inputs[1].is_constant:
            return self._convolution, 1
        if node.op == "byte_matmul" or (node.op == "matmul" and self._has_large_weights(node)):
            return self._inner_product, node.ndim - 1
        is_layer_norm = node.op == "normalize" and node.attrs["centre"] and node.attrs["epsilon"] > 0
        if is_layer_norm and (isinstance(node.size, Size) or _is_worth_a_pass(node.size)):
            return self._layer_norm, node.ndim - 1
        return None

    def _has_large_weights(self, product: Node) -> bool:
        """Weights that an embedding shares stay unpacked, and for a few rows ggml is then the faster."""
        rows = ops.swap_last_axes(product.inputs[1])
        if not rows.is_constant or rows.ndim != 2 or rows.size < SMALLEST_WEIGHTS or narrow_weights_of(product):
            return False
        return hint(product.size // product.shape[-1]) > _FEW_ROWS or not self.weights.stored(rows)

    def _convolution(self, node: Node, links: list[Link]) -> bool:
        (x, w), groups = node.inputs, node.attrs["groups"]
        # Kernels run along the last axis, so one of length 1 is left out.
        rank = node.ndim - (node.ndim > 3 and same(x.shape[-1], 1) and not any(node.attrs["pads"][-1]))
        weights = ops.reshape(w, (*[groups] * (groups > 1), w.shape[0] // groups, *w.shape[1:rank]))
        out = new_view((links[-1].last if links else node).dtype, node.shape, channels_last(node.ndim))
        result = dense_layout(out.dtype, node.shape[:rank], channels_last(rank))
        gaps = tuple(dilation - 1 for dilation in node.attrs["dilations"])
        geometry = (node.attrs["strides"], gaps, *zip(*node.attrs["pads"]))

        def arguments(bias: Layout | None) -> tuple[Any, ...]:
            signal = dense_layout(FLOAT32, x.shape[:rank], channels_last(rank))
            return dnnl.INFERENCE, dnnl.DIRECT, signal, Layout(FLOAT32, weights.shape, None), bias, result, *geometry

        source = self.dense(self.view(x), channels_last(node.ndim))
        return self._layer("convolution", arguments, node, source, weights, links, out, result)

    def _inner_product(self, node: Node, links: list[Link]) -> bool:
        a, weights = node.inputs[0], ops.swap_last_axes(node.inputs[1])
        source, out = self.dense(self.view(a)), new_view((links[-1].last if links else node).dtype, node.shape)
        is_result = (links[-1].last if links else node) in self._results  # spare rows would cost it a copy
        rows = product(node.shape[:-1]) if is_result else self._rounded_rows(source, out, links)
        result = dense_layout(out.dtype, (rows, node.shape[-1]))
        shared = self.weights.stored(weights)  # with an embedding, which needs whole rows
        layout = dense_layout(weights.dtype, weights.shape) if shared else Layout(weights.dtype, weights.shape, None)

        def arguments(bias: Layout | None) -> tuple[Any, ...]:
            return dnnl.INFERENCE, dense_layout(a.dtype, (rows, a.shape[-1])), layout, bias, result

        return self._layer("inner_product", arguments, node, source, shared or weights, links, out, result)

    def _rounded_rows(self, source: View, out: View, links: list[Link]) -> Dim:
        """A kernel serves one number of rows. So that a few lengths share one, the operands get rows to spare."""
        rows = product(out.shape[:-1])
        if not isinstance(rows, Size) or divides(_ROW_STEP, rows):
            return rows
        views = [
            source,
            out,
            *(self._residual(link.operand, out) for link in links if link.operand and link.is_residual),
        ]
        sizes = [view.size + (_ROW_STEP - 1) * view.shape[-1] for view in views]
        for view, size in zip(views, sizes):
            is_whole = same(view.offset, 0) and (same(view.buffer.size, view.size) or same(view.buffer.size, size))
            if view.buffer.home != "arena" or not is_whole:
                return rows
        is_cleared = source.buffer in self._cleared
        for view, size in zip(views, sizes):
            view.buffer.size = size
        self._cleared |= {source.buffer, out.buffer}
        if not is_cleared:  # stale integers would be subnormal floats, which are slow
            spare = View(source.buffer, (sizes[0] - source.size,), (1,), source.size)
            self.add(zeroing(spare))
        return ceil_div(rows, _ROW_STEP) * _ROW_STEP

    def _residual(self, operand: Node, out: View) -> View:
        return self.dense(self.view(operand).broadcast(out.shape), out.order)

    def _layer(
        self,
        kind: str,
        arguments: Callable[[Layout | None], tuple[Any, ...]],
        node: Node,
        source: View,
        weights: Node | View,
        links: list[Link],
        out: View,
        result: Layout,
    ) -> bool:
        channels = 1 if node.op == "conv" else node.ndim - 1
        reads, operands = [source], [dnnl.DST, dnnl.SRC]
        if isinstance(weights, View):
            reads, operands = [*reads, weights], [*operands, dnnl.WEIGHTS]
        bias = links[0].operand if links and links[0].name == "add" else None
        if bias and same(bias.size, node.shape[channels]) and is_per_channel(bias, node, channels):
            reads, operands = [*reads, self.dense(self.view(bias))], [*operands, dnnl.BIAS]
        else:
            bias = None
        post_ops, more = self._post_ops(links[bool(bias) :], out, result)
        packed = None if isinstance(weights, View) else weights
        layout = dense_layout(FLOAT32, (bias.size,)) if bias else None
        numbers = (*operands[:1], *[dnnl.WEIGHTS] * bool(packed), *operands[1:])
        recipe = Recipe(f"{kind}_forward", arguments(layout), numbers, post_ops)
        return self._finish(node, links, recipe, reads + more, out, packed)

    def _layer_norm(self, node: Node, links: list[Link]) -> bool:
        reads = [self.dense(self.view(each)) for each in (*node.inputs, *(link.operand for link in links)) if each]
        out = new_view(FLOAT32, node.shape)
        rows = dense_layout(FLOAT32, (self._rounded_rows(reads[0], out, []), node.shape[-1]))
        arguments = dnnl.INFERENCE, rows, rows, None, node.attrs["epsilon"], dnnl.SCALE_AND_SHIFT * bool(links)
        recipe = Recipe("layer_normalization_forward", arguments, (dnnl.DST, dnnl.SRC, dnnl.SCALE, dnnl.SHIFT))
        recipe = recipe._replace(operands=recipe.operands[: 1 + len(reads)])
        return self._finish(node, links, recipe, reads, out)

    def _pass(self, source: View, channels: int, links: list[Link]) -> bool:
        """A chain by itself, as the post-ops of a multiplication by 1 unless it starts with a binary link."""
        out = new_view(links[-1].last.dtype, source.shape, source.order)
        width = source.shape[channels]
        has_channels = any(link.operand and not link.is_residual and not same(link.operand.size, 1) for link in links)
        result = dense_layout(out.dtype, (source.size // width, width) if has_channels else (1, 1, source.size))
        one = Link("multiply", links[0].source, links[0].nodes, operand=ops.scalar(1, FLOAT32))
        ((name, operand), *post_ops), reads = self._post_ops([one] * (not links[0].operand) + links, out, result)
        arguments = dnnl.BINARY[name], result._replace(dtype=FLOAT32), operand, result
        recipe = Recipe("binary", arguments, (dnnl.DST, dnnl.SRC, dnnl.SRC_1), tuple(post_ops))
        return self._finish(None, links, recipe, [self.dense(source, source.order), *reads], out)

    def _post_ops(self, links: Sequence[Link], out: View, result: Layout) -> tuple[tuple[Any, ...], list[View]]:
        """And their operands. `result` is `out` as the primitive sees it, with the channels on axis 1."""
        post_ops: list[Any] = []
        reads = []
        for link in links:
            post_ops += link.post_ops
            if link.operand and link.is_residual:
                reads.append(self._residual(link.operand, out))
                post_ops.append((link.name, result._replace(dtype=FLOAT32)))
            elif link.operand:
                reads.append(self.dense(self.view(link.operand)))
                post_ops.append(
                    (link.name, dense_layout(FLOAT32, (1, link.operand.size, *[1] * (len(result.shape) - 2))))
                )
        return tuple(post_ops), reads

    def _finish(
        self,
        root: Node | None,
        links: list[Link],
        recipe: Recipe,
        reads: list[View],
        out: View,
        packed: Node | None = None,
    ) -> bool:
        what = " + ".join(([root.op] if root else []) + [link.name for link in links])
        if not self._run(what, recipe, reads, out, packed, risky=any(link.risky for link in links)):
            return False
        self.views[links[-1].last if links else root] = out  # type: ignore[index]
        return True

    def _run(
        self,
        what: str,
        recipe: Recipe,
        reads: list[View],
        out: View,
        packed: Node | None = None,
        *,
        risky: bool = False,
    ) -> bool:
        """Add a step of one primitive, if oneDNN has a kernel for it."""
        symbols, packer, watch = symbols_in(recipe), self._packer, self._watch
        if not (make := self._makers.find(recipe, symbols, packs=bool(packed))):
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
        if node.inputs[1].is_constant or hint(multiply_adds(node)) < SMALLEST_PRODUCT or same(node.shape[-2], 1):
            return super().matmul(node)
        a, b = (matrices(self, self.view(each), node.shape[:-2]) for each in node.inputs)
        a, out = a if is_plain(a) else self.dense(a), self.output(node)
        layouts = strided_layout(a), strided_layout(b), None, dense_layout(FLOAT32, node.shape)
        recipe = Recipe("matmul", layouts, (dnnl.DST, dnnl.SRC, dnnl.WEIGHTS))
        return self._run("matmul", recipe, [a, b], out) or super().matmul(node)

    def copy(self, source: View, target: View) -> None:
        views = merge_views([source, target], target.order)
        transposes = not in_rows([source, target], target) and all(map(is_plain, views)) and views[0].ndim <= 6
        if transposes and source.dtype in dnnl.TYPES and _is_worth_a_pass(source.size):
            recipe = Recipe("reorder", tuple(map(strided_layout, views)), (dnnl.DST, dnnl.SRC))
            if source.dtype != np.int32 and self._run("copy", recipe, [source], target):
                return
        super().copy(source, target)

    def pool(self, node: Node) -> bool:
        """oneDNN's maximum loses NaN, and starts from the lowest finite number."""
        (x,), window, pads = node.inputs, node.attrs["window"], node.attrs["pads"]
        is_max, order = node.attrs["kind"] == "max", channels_last(node.ndim)
        if not _always_covers(node) or product(window) > _LARGEST_WINDOW or node.ndim > 5:
            return False
        source = self.view(x)
        if (is_max and not (self._takes_risks and _is_bounded_below(x))) or not source.is_dense(order):
            return False
        layouts = (dense_layout(FLOAT32, each.shape, order) for each in (x, node))
        geometry = node.attrs["strides"], window, (0,) * len(window), *zip(*pads)
        arguments = dnnl.INFERENCE, dnnl.MAX_POOL if is_max else dnnl.MEAN_POOL, *layouts, *geometry
        post_ops = () if is_max else (("linear", float(product(window)), -0.0),)
        recipe = Recipe("pooling_forward", arguments, (dnnl.DST, dnnl.SRC), post_ops)
        return self._run("pool", recipe, [source], self.output(node, order), risky=is_max)

    def attention(self, node: Node) -> bool:
        return attend(self, self._makers, node) or super().attention(node)


def _is_worth_a_pass(size: Dim) -> bool:
    return hint(size) >= SMALLEST_PASS * (_COST_OF_VARYING if isinstance(size, Size) else 1)


def _is_bounded_below(node: Node) -> bool:
    """Whether it is never -inf."""
    while (node := unmoved(node)).op == "pool" and node.attrs["kind"] == "max" and _always_covers(node):
        node = node.inputs[0]
    if node.op == "maximum":
        return any(each.value is not None and np.isfinite(each.value).all() for each in node.inputs)
    return node.op in ("silu", "gelu", "gelu_tanh", "sigmoid", "tanh", "abs")


def _always_covers(pool: Node) -> bool:
    """Whether each window holds an element, and not only padding."""
    window, dilations, pads = (pool.attrs[name] for name in ("window", "dilations", "pads"))
    return max(dilations) == 1 and all(
        isinstance(pad, int) and pad < side for side, pair in zip(window, pads) for pad in pair
    )


def _scale_and_shift(links: list[Link]) -> list[Link]:
    """The first two links, if they are what a layer norm has built in."""
    whole = [link.name for link in links[:2] if link.operand and link.operand.shape[-1:] == link.last.shape[-1:]]
    per_channel = all(is_per_channel(link.operand or link.last, link.last, link.last.ndim - 1) for link in links[:2])
    return links[:2] if whole == ["multiply", "add"] and per_channel else []
