"""Layers: convolutions, matmuls with weights and layer norms, each with the post-ops that it can take in."""

import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ggml_py.backends.calls import add_zeroing
from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.layouts import Layout, dense_layout
from ggml_py.backends.onednn.post_ops import MAX_POST_OPS, PostOp, is_per_channel, suited_to
from ggml_py.backends.onednn.primitive_lowering import PrimitiveLowering
from ggml_py.backends.onednn.primitives import Descriptor
from ggml_py.compiler.costs import multiply_adds
from ggml_py.compiler.quantized import block_weights_of, has_half_weights, quantized_weights_of
from ggml_py.compiler.rewriting import unmoved
from ggml_py.compiler.views import Buffer, View, channels_last, new_view
from ggml_py.deferred import ml_dtypes
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import Dim, Size, divides, hint, product, round_up, same

SMALLEST_WEIGHTS = 1 << 12  # elements of a matmul's: with fewer, making kernels costs more than oneDNN saves
SMALLEST_HALVED = 1 << 18  # multiply-adds
_FEW_ROWS = 8
_ROW_STEP = 4
_FLAG_NAN = "clip", -math.inf, math.inf  # a post-op that changes no number, and shows a NaN to the watch


def is_layer(node: Node) -> bool:
    if node.op in ("byte_conv", "byte_matmul"):
        return True
    if node.op not in ("conv", "matmul", "normalize") or node.dtype != FLOAT32:
        return False
    if node.op == "normalize":
        is_layer_norm = node.attrs["centre"] and node.attrs["epsilon"] > 0
        return is_layer_norm and (isinstance(node.size, Size) or PrimitiveLowering.is_worth_a_primitive(node.size))
    weights = node.inputs[1]
    if not weights.is_constant:
        return False
    if node.op == "conv":
        return node.ndim <= 5
    return (
        weights.ndim == 2
        and weights.size >= SMALLEST_WEIGHTS
        and not (quantized_weights_of(node) or block_weights_of(node) or has_half_weights(node))
    )


def room_after(node: Node) -> int:
    """For how many post-ops. A layer norm has only its scale and its shift."""
    if not is_layer(node):
        return 0
    return 2 if node.op == "normalize" else MAX_POST_OPS


class Layers:
    """Large layers among `may_round` take bfloat16 operands, and pass their results to one another in it."""

    def __init__(self, on: PrimitiveLowering, may_round: Collection[Node]) -> None:
        self._on: PrimitiveLowering = weakref.proxy(on)  # a cycle would hold the weights until it was collected
        self._may_round = may_round
        self._results = {unmoved(node) for node in on.kept}
        self._cleared: set[Buffer] = set()  # whose spare rows hold ordinary numbers
        self._unpadded: dict[Buffer, Dim] = {}  # the sizes of those that have margins
        self._half_precision: dict[Node, bool] = {}

    def add(self, layer: Node, post_ops: Sequence[PostOp]) -> int | None:
        """Add its dispatch, and say how many of the post-ops that took in. None if oneDNN does not run the layer."""
        post_ops = suited_to(_channels(layer), post_ops)
        if layer.op == "normalize":
            add, post_ops = self._layer_norm, _scale_and_shift(post_ops)
        elif self._is_half_precision(layer) or not self._is_faster_in_ggml(layer):
            add = self._weighted
        else:
            return None
        if add(layer, post_ops):
            return len(post_ops)
        return 0 if post_ops and add(layer, []) else None

    def _is_faster_in_ggml(self, layer: Node) -> bool:
        """Weights that an embedding shares stay unpacked, and for a few rows ggml is then the faster."""
        return self._shares_weights(layer) and hint(layer.size // layer.shape[-1]) <= _FEW_ROWS

    def _shares_weights(self, layer: Node) -> bool:
        return layer.op == "matmul" and self._on.is_stored_row_major(ops.swap_last_axes(layer.inputs[1]))

    def _is_half_precision(self, node: Node) -> bool:
        """Decided once, since the layer before may act on the answer."""
        if node not in self._half_precision:
            self._half_precision[node] = self._gains_from_half_precision(node)
        return self._half_precision[node]

    def _gains_from_half_precision(self, node: Node) -> bool:
        if node not in self._may_round or node.op not in ("conv", "matmul") or not is_layer(node):
            return False
        return hint(multiply_adds(node)) >= SMALLEST_HALVED and not self._shares_weights(node)

    def _weighted(self, node: Node, post_ops: list[PostOp]) -> bool:
        on, x, last = self._on, node.inputs[0], post_ops[-1].last if post_ops else node
        method = self._convolution if _is_convolution(node) else self._inner_product
        order = channels_last(node.ndim) if _is_convolution(node) else None
        if self._is_half_precision(node):
            bfloat16 = np.dtype(ml_dtypes.bfloat16)
            stays_half = (
                last.dtype == FLOAT32 and last not in on.kept and all(map(self._is_half_precision, on.readers[last]))
            )
            source = on.converted(on.view(x), bfloat16, order)
            if method(node, post_ops, source, new_view(bfloat16 if stays_half else last.dtype, node.shape, order)):
                return True
        if on.view(x).dtype != x.dtype:
            on.views[x] = on.converted(on.view(x), x.dtype, order)
        return method(node, post_ops, on.dense(on.view(x), order), new_view(last.dtype, node.shape, order))

    def _convolution(self, node: Node, post_ops: list[PostOp], source: View, out: View) -> bool:
        (x, w), groups = node.inputs, node.attrs["groups"]
        # Kernels run along the last axis, so one of length 1 is left out.
        drops_last_axis = node.ndim > 3 and same(x.shape[-1], 1) and not any(node.attrs["pads"][-1])
        rank = node.ndim - 1 if drops_last_axis else node.ndim
        if rank == 5 and source.dtype != FLOAT32 and w.shape[2] > 1 and x.shape[2] == 1:
            return False  # oneDNN rearranges such weights as if they too had a depth of 1
        filters = (groups, w.shape[0] // groups) if groups > 1 else (w.shape[0],)
        weights = ops.reshape(w, (*filters, *w.shape[1:rank]))
        pads = node.attrs["pads"]
        if rank == 3 and (padded := self._with_margins(source, *pads[0])):
            source, pads = padded, ((0, 0), *pads[1:])
        signal, result = (dense_layout(each.dtype, each.shape[:rank], channels_last(rank)) for each in (source, out))
        gaps = tuple(dilation - 1 for dilation in node.attrs["dilations"])
        geometry = (node.attrs["strides"], gaps, *zip(*pads))

        def arguments(bias: Layout | None) -> tuple[Any, ...]:
            layouts = signal, Layout(_weights_type(weights, source), weights.shape, None), bias, result
            return dnnl.INFERENCE, dnnl.DIRECT, *layouts, *geometry

        return self._add("convolution", arguments, node, source, weights, post_ops, out, result)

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

    def _inner_product(self, node: Node, post_ops: list[PostOp], source: View, out: View) -> bool:
        weights = ops.swap_last_axes(node.inputs[1])
        is_result = (post_ops[-1].last if post_ops else node) in self._results  # spare rows would cost it a copy
        rows = product(node.shape[:-1]) if is_result else self._rounded_rows(source, out, post_ops)
        matrix, result = (dense_layout(each.dtype, (rows, each.shape[-1])) for each in (source, out))
        shared = self._on.weights(weights) if self._on.is_stored_row_major(weights) else None
        dtype = _weights_type(weights, source)
        layout = dense_layout(weights.dtype, weights.shape) if shared else Layout(dtype, weights.shape, None)

        def arguments(bias: Layout | None) -> tuple[Any, ...]:
            return dnnl.INFERENCE, matrix, layout, bias, result

        return self._add("inner_product", arguments, node, source, shared or weights, post_ops, out, result)

    def _rounded_rows(self, source: View, out: View, post_ops: list[PostOp]) -> Dim:
        """A kernel serves one number of rows. So that a few lengths share one, the operands get rows to spare."""
        rows = product(out.shape[:-1])
        if not isinstance(rows, Size) or divides(_ROW_STEP, rows):
            return rows
        residuals = [self._on.residual(each.operand, out) for each in post_ops if each.operand and each.is_residual]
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
        return round_up(rows, _ROW_STEP)

    def _add(
        self,
        kind: str,
        arguments: Callable[[Layout | None], tuple[Any, ...]],
        node: Node,
        source: View,
        weights: Node | View,
        post_ops: list[PostOp],
        out: View,
        result: Layout,
    ) -> bool:
        on, channels = self._on, _channels(node)
        operands, reads = [dnnl.DST, dnnl.SRC], [source]
        if isinstance(weights, View):
            packed = None
            operands.append(dnnl.WEIGHTS)
            reads.append(weights)
        else:
            packed = weights
            operands.insert(1, dnnl.WEIGHTS)  # the kernel holds packed weights, and passes them before what it reads
        bias = post_ops[0].operand if post_ops and post_ops[0].name == "add" else None
        if bias and same(bias.size, node.shape[channels]) and is_per_channel(bias, node, channels):
            bias_layout, after_bias = dense_layout(FLOAT32, (bias.size,)), post_ops[1:]
            operands.append(dnnl.BIAS)
            reads.append(on.dense(on.view(bias)))
        else:
            bias_layout, after_bias = None, post_ops
        entries, more_reads = on.describe(after_bias, out, result)
        # AMX multiplies some elements beside a window by zero, which makes NaN of infinity and spreads NaN.
        risky = kind == "convolution" and source.dtype.name == "bfloat16"
        if risky:
            entries = (_FLAG_NAN, *entries)
        descriptor = Descriptor(f"{kind}_forward", arguments(bias_layout), tuple(operands), entries)
        return on.finish(node, post_ops, descriptor, reads + more_reads, out, packed, risky=risky)

    def _layer_norm(self, node: Node, post_ops: list[PostOp]) -> bool:
        on = self._on
        inputs = [*node.inputs, *(each.operand for each in post_ops if each.operand)]
        reads = [on.dense(on.view(each)) for each in inputs]
        out = new_view(FLOAT32, node.shape)
        rows = dense_layout(FLOAT32, (self._rounded_rows(reads[0], out, []), node.shape[-1]))
        flags = dnnl.SCALE_AND_SHIFT if post_ops else 0
        operands = (dnnl.DST, dnnl.SRC, dnnl.SCALE, dnnl.SHIFT) if post_ops else (dnnl.DST, dnnl.SRC)
        arguments = dnnl.INFERENCE, rows, rows, None, node.attrs["epsilon"], flags
        return on.finish(node, post_ops, Descriptor("layer_normalization_forward", arguments, operands), reads, out)


def _is_convolution(layer: Node) -> bool:
    return layer.op in ("conv", "byte_conv")


def _weights_type(weights: Node, source: View) -> np.dtype:
    return source.dtype if weights.dtype == FLOAT32 else weights.dtype


def _channels(layer: Node) -> int:
    return 1 if _is_convolution(layer) else layer.ndim - 1


def _scale_and_shift(post_ops: list[PostOp]) -> list[PostOp]:
    """The first two post-ops, if they are what a layer norm has built in."""
    first_two = post_ops[:2]
    if [each.name for each in first_two] != ["multiply", "add"]:
        return []
    return first_two if all(map(_has_a_number_per_column, first_two)) else []


def _has_a_number_per_column(post_op: PostOp) -> bool:
    operand, result = post_op.operand, post_op.last
    if operand is None or operand.shape[-1:] != result.shape[-1:]:
        return False
    return is_per_channel(operand, result, result.ndim - 1)
