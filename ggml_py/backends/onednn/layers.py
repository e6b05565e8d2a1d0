"""Convolutions, products with weights and layer norms, each with the links that it can take in."""

import functools
import math
import weakref
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ggml_py.backends.calls import add_zeroing
from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.chains import Chains, Link, is_per_channel
from ggml_py.backends.onednn.layouts import Layout, dense_layout
from ggml_py.backends.onednn.primitive_lowering import PrimitiveLowering
from ggml_py.backends.onednn.primitives import Descriptor
from ggml_py.compiler.costs import multiply_adds
from ggml_py.compiler.quantized import quantized_weights_of
from ggml_py.compiler.rewriting import unmoved
from ggml_py.compiler.views import Buffer, View, channels_last, new_view
from ggml_py.deferred import ml_dtypes
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import Dim, Size, ceil_div, divides, hint, product, same

SMALLEST_WEIGHTS = 1 << 12  # elements of a product's: with fewer, making kernels costs more than oneDNN saves
SMALLEST_HALVED = 1 << 18  # multiply-adds
_FEW_ROWS = 8
_ROW_STEP = 4
_FLAG_NAN = "clip", -math.inf, math.inf  # a post-op that changes no number, and shows a NaN to the watch


class Layers:
    """Large products among `may_round` take bfloat16 operands, and pass their results to one another in it."""

    def __init__(self, on: PrimitiveLowering, may_round: Collection[Node]) -> None:
        self._on: PrimitiveLowering = weakref.proxy(on)  # a cycle would hold the weights until it was collected
        self._may_round = may_round
        self._results = {unmoved(node) for node in on.kept}
        self._cleared: set[Buffer] = set()  # whose spare rows hold ordinary numbers
        self._unpadded: dict[Buffer, Dim] = {}  # the sizes of those that have margins
        self._decided: dict[Node, bool] = {}

    def start(self, node: Node, chains: Chains) -> tuple[list[Link], Callable[[], bool]] | None:
        """If the node is such a layer: its links, and what adds its step or says that oneDNN has no kernel."""
        if self._is_halved(node) or self._is_weighted(node):
            links = chains.after(node, _channels(node))
            return links, functools.partial(self._weighted, node, links)
        is_norm = (
            node.op == "normalize" and node.dtype == FLOAT32 and node.attrs["centre"] and node.attrs["epsilon"] > 0
        )
        if is_norm and (isinstance(node.size, Size) or self._on.is_worth_a_pass(node.size)):
            links = _scale_and_shift(chains.after(node, node.ndim - 1))
            return links, functools.partial(self._layer_norm, node, links)
        return None

    def _is_weighted(self, node: Node) -> bool:
        """Weights that an embedding shares stay unpacked, and for a few rows ggml is then the faster."""
        if node.dtype != FLOAT32 or node.op not in ("conv", "matmul") or not node.inputs[1].is_constant:
            return node.op in ("byte_conv", "byte_matmul")
        if node.op == "conv":
            return node.ndim <= 5
        rows = ops.swap_last_axes(node.inputs[1])
        if rows.ndim != 2 or rows.size < SMALLEST_WEIGHTS or quantized_weights_of(node):
            return False
        return hint(node.size // node.shape[-1]) > _FEW_ROWS or not self._on.is_stored_row_major(rows)

    def _is_halved(self, node: Node) -> bool:
        """Decided once, since the layer before may act on the answer."""
        if node not in self._decided:
            self._decided[node] = self._gains_from_halving(node)
        return self._decided[node]

    def _gains_from_halving(self, node: Node) -> bool:
        if node not in self._may_round or hint(multiply_adds(node)) < SMALLEST_HALVED or not self._is_weighted(node):
            return False
        return node.op == "conv" or not self._on.is_stored_row_major(ops.swap_last_axes(node.inputs[1]))

    def _weighted(self, node: Node, links: list[Link]) -> bool:
        on, x, last = self._on, node.inputs[0], links[-1].last if links else node
        method = self._convolution if _is_convolution(node) else self._inner_product
        order = channels_last(node.ndim) if _is_convolution(node) else None
        if self._is_halved(node):
            short = np.dtype(ml_dtypes.bfloat16)
            stays_short = last.dtype == FLOAT32 and last not in on.kept and all(map(self._is_halved, on.readers[last]))
            source = on.converted(on.view(x), short, order)
            if method(node, links, source, new_view(short if stays_short else last.dtype, node.shape, order)):
                return True
        if on.view(x).dtype != x.dtype:
            on.views[x] = on.converted(on.view(x), x.dtype, order)
        return method(node, links, on.dense(on.view(x), order), new_view(last.dtype, node.shape, order))

    def _convolution(self, node: Node, links: list[Link], source: View, out: View) -> bool:
        (x, w), groups = node.inputs, node.attrs["groups"]
        # Kernels run along the last axis, so one of length 1 is left out.
        rank = node.ndim - (node.ndim > 3 and same(x.shape[-1], 1) and not any(node.attrs["pads"][-1]))
        if rank == 5 and source.dtype != FLOAT32 and w.shape[2] > 1 and x.shape[2] == 1:
            return False  # oneDNN rearranges such weights as if they too had a depth of 1
        weights = ops.reshape(w, (*[groups] * (groups > 1), w.shape[0] // groups, *w.shape[1:rank]))
        pads = node.attrs["pads"]
        if rank == 3 and (padded := self._with_margins(source, *pads[0])):
            source, pads = padded, ((0, 0), *pads[1:])
        signal, result = (dense_layout(each.dtype, each.shape[:rank], channels_last(rank)) for each in (source, out))
        gaps = tuple(dilation - 1 for dilation in node.attrs["dilations"])
        geometry = (node.attrs["strides"], gaps, *zip(*pads))

        def arguments(bias: Layout | None) -> tuple[Any, ...]:
            layouts = signal, Layout(_weights_type(weights, source), weights.shape, None), bias, result
            return dnnl.INFERENCE, dnnl.DIRECT, *layouts, *geometry

        return self._add("convolution", arguments, node, source, weights, links, out, result)

    def _with_margins(self, signal: View, before: Dim, after: Dim) -> View | None:
        """One signal of varying length, padded where it lies. Kernels that pad take 40 ms to make for each length."""
        (batch, channels, length, *rest), buffer = signal.shape, signal.buffer
        spare = buffer.size - signal.size
        if not (same(batch, 1) and isinstance(length, Size) and buffer.space == "arena" and same(signal.offset, 0)):
            return None
        if not (isinstance(spare, int) and isinstance(before, int) and isinstance(after, int) and before + after):
            return None
        if not same(self._unpadded.get(buffer, buffer.size), signal.size):  # the rest is another view's
            return None
        lead, trail = before * int(channels), after * int(channels)
        self._unpadded[buffer] = signal.size
        buffer.lead, buffer.size = max(buffer.lead, lead), signal.size + max(spare, trail, 1)
        for offset, count in (-lead, lead), (signal.size, trail):
            add_zeroing(self._on, View(buffer, (count,), (1,), offset))
        return signal._replace(shape=(batch, channels, before + length + after, *rest), offset=-lead)

    def _inner_product(self, node: Node, links: list[Link], source: View, out: View) -> bool:
        weights = ops.swap_last_axes(node.inputs[1])
        is_result = (links[-1].last if links else node) in self._results  # spare rows would cost it a copy
        rows = product(node.shape[:-1]) if is_result else self._rounded_rows(source, out, links)
        matrix, result = (dense_layout(each.dtype, (rows, each.shape[-1])) for each in (source, out))
        shared = self._on.weights(weights) if self._on.is_stored_row_major(weights) else None
        dtype = _weights_type(weights, source)
        layout = dense_layout(weights.dtype, weights.shape) if shared else Layout(dtype, weights.shape, None)

        def arguments(bias: Layout | None) -> tuple[Any, ...]:
            return dnnl.INFERENCE, matrix, layout, bias, result

        return self._add("inner_product", arguments, node, source, shared or weights, links, out, result)

    def _rounded_rows(self, source: View, out: View, links: list[Link]) -> Dim:
        """A kernel serves one number of rows. So that a few lengths share one, the operands get rows to spare."""
        rows = product(out.shape[:-1])
        if not isinstance(rows, Size) or divides(_ROW_STEP, rows):
            return rows
        residuals = [self._on.residual(link.operand, out) for link in links if link.operand and link.is_residual]
        sizes = {view: view.size + (_ROW_STEP - 1) * view.shape[-1] for view in (source, *residuals, out)}
        for view, size in sizes.items():
            is_whole = same(view.offset, 0) and same(
                view.buffer.size, size if view.buffer in self._cleared else view.size
            )
            if view.buffer.space != "arena" or not is_whole:
                return rows
        for view, size in sizes.items():
            view.buffer.size = size
            if view is not out and view.buffer not in self._cleared:  # stale integers would be NaN or slow subnormals
                add_zeroing(self._on, View(view.buffer, (size - view.size,), (1,), view.size))
            self._cleared.add(view.buffer)
        return ceil_div(rows, _ROW_STEP) * _ROW_STEP

    def _add(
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
        on, channels = self._on, _channels(node)
        reads, operands = [source], [dnnl.DST, dnnl.SRC]
        if isinstance(weights, View):
            reads, operands = [*reads, weights], [*operands, dnnl.WEIGHTS]
        bias = links[0].operand if links and links[0].name == "add" else None
        if bias and same(bias.size, node.shape[channels]) and is_per_channel(bias, node, channels):
            reads, operands = [*reads, on.dense(on.view(bias))], [*operands, dnnl.BIAS]
        else:
            bias = None
        post_ops, more = on.post_ops(links[bool(bias) :], out, result)
        # AMX multiplies some elements beside a window by zero, which makes NaN of infinity and spreads NaN.
        risky = kind == "convolution" and source.dtype.name == "bfloat16"
        post_ops = (_FLAG_NAN, *post_ops) if risky else post_ops
        packed = None if isinstance(weights, View) else weights
        layout = dense_layout(FLOAT32, (bias.size,)) if bias else None
        numbers = (*operands[:1], *[dnnl.WEIGHTS] * bool(packed), *operands[1:])
        descriptor = Descriptor(f"{kind}_forward", arguments(layout), numbers, post_ops)
        return on.finish(node, links, descriptor, reads + more, out, packed, risky=risky)

    def _layer_norm(self, node: Node, links: list[Link]) -> bool:
        on = self._on
        reads = [on.dense(on.view(each)) for each in (*node.inputs, *(link.operand for link in links)) if each]
        out = new_view(FLOAT32, node.shape)
        rows = dense_layout(FLOAT32, (self._rounded_rows(reads[0], out, []), node.shape[-1]))
        arguments = dnnl.INFERENCE, rows, rows, None, node.attrs["epsilon"], dnnl.SCALE_AND_SHIFT * bool(links)
        operands = (dnnl.DST, dnnl.SRC, dnnl.SCALE, dnnl.SHIFT)[: 1 + len(reads)]
        return on.finish(node, links, Descriptor("layer_normalization_forward", arguments, operands), reads, out)


def _is_convolution(layer: Node) -> bool:
    return layer.op in ("conv", "byte_conv")


def _weights_type(weights: Node, source: View) -> np.dtype:
    return source.dtype if weights.dtype == FLOAT32 else weights.dtype


def _channels(layer: Node) -> int:
    return 1 if _is_convolution(layer) else layer.ndim - 1


def _scale_and_shift(links: list[Link]) -> list[Link]:
    """The first two links, if they are what a layer norm has built in."""
    whole = [link.name for link in links[:2] if link.operand and link.operand.shape[-1:] == link.last.shape[-1:]]
    per_channel = all(is_per_channel(link.operand or link.last, link.last, link.last.ndim - 1) for link in links[:2])
    return links[:2] if whole == ["multiply", "add"] and per_channel else []
