"""Each primitive as ggml nodes on the CPU, where ggml has it; else as its numpy meaning, written into the arena."""

import math
from collections.abc import Sequence

import numpy as np

from ggml_py.backends.calls import add_zeroing
from ggml_py.backends.ggml.attention import add_flash_attention
from ggml_py.backends.ggml.blocks import add_in_blocks
from ggml_py.backends.ggml.convolution import convolve_on_cpu
from ggml_py.backends.ggml.experts import add_expert_matmul
from ggml_py.backends.ggml.kernels import Converting, MaskedSoftmax, SetRows, add_operator
from ggml_py.backends.ggml.linear_attention import add_delta_rule
from ggml_py.backends.ggml.operator_lowering import BINARY, OperatorLowering
from ggml_py.backends.ggml.quantized import Splits, add_quantized
from ggml_py.backends.growing import room_for
from ggml_py.backends.numpy.kernels import NumpyKernel, add_in_numpy
from ggml_py.compiler.lowering import order_like, part_of
from ggml_py.compiler.quantized import block_weights_of, quantized_weights_of
from ggml_py.compiler.rewriting import scalar_value
from ggml_py.compiler.target import LoweredAlias, PlacedGraph
from ggml_py.compiler.views import Order, View, merge_views, new_view, reshaped
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.primitives import ELEMENTWISE
from ggml_py.ir.sizes import Size, hint, product, same

_UNARY = {"silu": "silu", "gelu": "gelu_erf", "negative": "neg"}  # numpy's vector code beats ggml's other ones
FLOAT16 = np.dtype(np.float16)
_FEW_ROWS = 4
_LARGEST_COPIED = 1 << 12  # elements
_SHORTEST_ROW = 8  # ggml's loops start afresh on each row


class CpuLowering(OperatorLowering):
    def __init__(self, graph: PlacedGraph) -> None:
        super().__init__(graph)
        self._splits: Splits = {}

    def compute(self, node: Node) -> None:
        method = self.elementwise if node.op in ELEMENTWISE else getattr(self, node.op, None)
        if quantized_weights_of(node):
            add_quantized(self, node, self.output(node), self._splits)
        elif matrix := block_weights_of(node):
            add_in_blocks(self, node, matrix)
        elif node.op == "flash_attention":
            add_flash_attention(self, node)
        elif node.op in ("concat", "pad"):
            getattr(self, node.op)(node)
        elif node.op == "cast" and {node.dtype, node.inputs[0].dtype} == {FLOAT32, FLOAT16}:
            self.cast(node)
        elif not (method and node.dtype == node.inputs[0].dtype == FLOAT32 and method(node)):
            self.in_numpy(node)

    def slot_in(self, concat: Node, position: int, order: Order | None) -> View | None:
        if not concat.attrs.get("in_place"):
            return None
        if concat not in self.views:
            self.views[concat] = new_view(concat.dtype, concat.shape)
        slot = part_of(concat, self.views[concat], position)
        return slot if slot.is_dense(order) else None

    def extend_in_place(self, node: Node) -> bool:
        if node.op != "concat" or (start := node.inputs[0]).op != "input":
            return False
        axis = node.attrs["axis"]
        if not isinstance(start.shape[axis], Size):
            return False
        store = new_view(node.dtype, room_for(node.shape, axis), space="output")
        whole = self.views[node] = store.slice_axis(axis, 0, node.shape[axis])
        for position, part in enumerate(node.inputs[1:], 1):
            self.copy(self.view(part), part_of(node, whole, position))
        self.stage.aliases.append(LoweredAlias("append", node, start, store))
        return True

    def write_update(self, node: Node, whole: View) -> None:
        update, *shifts = map(self.view, node.inputs[1:])
        is_one_step = shifts and whole.ndim == 4 and node.attrs["axis"] == 2 and same(update.shape[2], 1)
        if is_one_step and _sets_rows(update, whole, *shifts):
            add_operator(self, SetRows("set_rows"), [update, reshaped(shifts[0], (whole.shape[0], 1, 1))], whole)
        elif shifts:
            kernel = NumpyKernel("update_slice", node.attrs, ())
            self.add(kernel, [update, *shifts], whole, "numpy update_slice", update.shape)
        else:
            self.copy(update, whole.slice(node.attrs["starts"], (1,) * whole.ndim, update.shape))

    def is_copied(self, node: Node) -> bool:
        """Copying a small array costs less than pointing the steps at it. A decoder's cache does not stay small."""
        may_grow = isinstance(node.size, Size) and any(each.op == "concat" for each in (node, *self.readers[node]))
        return hint(node.size) <= _LARGEST_COPIED and not may_grow

    def in_numpy(self, node: Node) -> None:
        reads = [self.view(source) for source in node.inputs]
        order = order_like([view.broadcast(node.shape) for view in reads]) if node.op in ELEMENTWISE else None
        if node.op in ("pool", "reduce") or (node.op == "take" and reads[1].ndim == 1):
            order = reads[0].order
        add_in_numpy(self, node.op, node.attrs, reads, self.output(node, order))

    def copy(self, source: View, target: View) -> None:
        views = in_rows([source, target], target)
        if views and source.dtype.itemsize <= 8:
            self.ggml("dup", views[:1], views[1])
        else:
            add_in_numpy(self, "copy", {}, [source], target)

    def fill_with_zeros(self, view: View) -> None:
        add_zeroing(self, view)

    def cast(self, node: Node) -> None:
        """Between float32 and float16."""
        source = self.view(node.inputs[0])
        out = self.output(node, source.order)
        if views := in_rows([source, out], out):
            add_operator(self, Converting("cpy"), views[:1], views[1])
        else:
            add_in_numpy(self, "cast", {}, [source], out)

    def elementwise(self, node: Node) -> bool:
        if node.op not in BINARY and node.op not in _UNARY:
            return False
        reads = [self.view(source).broadcast(node.shape) for source in node.inputs]
        out = self.output(node, order_like(reads))
        name, parameters = BINARY.get(node.op) or _UNARY[node.op], []
        if node.op == "multiply" and (factors := [scalar_value(source) for source in node.inputs]) != [None, None]:
            name, reads, parameters = "scale", [reads[factors.index(None)]], [f for f in factors if f is not None]
        views = in_rows([*reads, out], out, may_reverse=name in BINARY.values())
        return bool(views) and self.ggml(name, views[:-1], views[-1], *parameters)

    def as_4d(self, view: View) -> View:
        """With contiguous rows, and its inner batch axes merged."""
        shape = (view.shape[0], product(view.shape[1:-2]), *view.shape[-2:]) if view.ndim > 4 else view.shape
        view = self.with_rows(view)
        return view.reshape(shape) or reshaped(self.dense(view), shape)

    def multiply(self, a: View, b: View, out: View) -> None:
        repeats_columns = same(b.strides[-1], 0)
        has_columns = same(b.strides[-2], 1) and not (b.is_contiguous_along(-1) or repeats_columns or b.runs_backwards)
        if has_columns and out.ndim <= 5 and not isinstance(a.shape[-2], Size) and a.shape[-2] <= _FEW_ROWS:
            return self.combine_rows(a, b.swap_last_axes(), out)
        super().multiply(a, b, out)

    def combine_rows(self, a: View, b: View, out: View) -> None:
        """out = a @ b as sums of b's rows, which for a few rows of `a` is faster than to transpose `b`."""
        batch = out.shape[:-2]
        a, b = self.dense(a.broadcast(batch + a.shape[-2:])), b.broadcast(batch + b.shape[-2:])
        if out.ndim == 5 and same(b.strides[2], 0):  # heads that share `b` are more rows
            b = b._replace(shape=b.shape[:2] + b.shape[3:], strides=b.strides[:2] + b.strides[3:])
            a, out = (reshaped(each, (*batch[:2], product(each.shape[2:4]), each.shape[4])) for each in (a, out))
        a, b, out = map(self.as_4d, (a, b, out))
        self.ggml("out_prod", [b, a.swap_last_axes()], out)

    def attention(self, node: Node) -> bool:
        q, k, v, *mask = map(self.view, node.inputs)
        scores, weights = (new_view(FLOAT32, (*node.shape[:-1], k.shape[-2])) for _ in range(2))
        self.multiply(q, k, scores)
        *operands, out = map(self.as_4d, [scores, *(each.broadcast(scores.shape) for each in mask), weights])
        add_operator(self, MaskedSoftmax("soft_max", (node.attrs["scale"],)), operands, out)
        if node.attrs["zero_nan"]:  # no weight is negative, and ggml's relu makes NaN zero
            self.ggml("relu", [out], out)
        self.multiply(weights, v.swap_last_axes(), self.output(node))
        return True

    def linear_attention(self, node: Node) -> bool:
        return add_delta_rule(self, node)

    def expert_matmul(self, node: Node) -> bool:
        add_expert_matmul(self, node)
        return True

    def conv(self, node: Node) -> bool:
        return convolve_on_cpu(self, node)


def _sets_rows(update: View, whole: View, shifts: View) -> bool:
    """Whether ggml can put each row's one step in its place."""
    fills_rows = ops.same_shape((*update.shape[:2], update.shape[3]), (*whole.shape[:2], whole.shape[3]))
    are_plain = all(same(each.strides[-1], 1) and not each.runs_backwards for each in (update, whole))
    return fills_rows and are_plain and whole.dtype in (FLOAT32, FLOAT16) and shifts.dtype == ops.INT64


def in_rows(views: Sequence[View], out: View, *, may_reverse: bool = False) -> list[View]:
    """The views with at most four axes and long contiguous rows, or nothing if they have no such form."""
    merged = merge_views(views, out.order)
    if merged[0].ndim == 1 and not isinstance(size := merged[0].shape[0], Size):  # threads share out whole rows
        rows = math.gcd(size, 16) if size > 4096 else 1
        merged = [reshaped(view, (rows, size // rows)) for view in merged]
    fits = 0 < merged[0].ndim <= 4 and (merged[0].ndim == 1 or hint(merged[0].shape[-1]) >= _SHORTEST_ROW)
    if not fits or (not may_reverse and any(view.runs_backwards for view in merged)):
        return []
    return merged if all(same(view.strides[-1], 1) for view in merged) else []
