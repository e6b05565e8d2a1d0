"""Causal attention in ggml's flash attention, which keeps no scores and reads a float16 cache as it is."""

import math

import numpy as np

from ggml_py.backends.ggml.kernels import FlashAttention, add_operator
from ggml_py.compiler.expansions import masked_attention
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.quantized import FEW_ROWS
from ggml_py.compiler.simplify import unwidened
from ggml_py.compiler.views import View, new_view, reshaped
from ggml_py.ir import ops
from ggml_py.ir.node import Node, emit
from ggml_py.ir.ops import FLOAT32, INT64
from ggml_py.ir.sizes import Dim, Size, product, round_up, same

_TILE = 64  # queries: given fewer, ggml takes them one by one, which is slower for all but a few
_FLOAT16, _INT32 = np.dtype(np.float16), np.dtype(np.int32)


def causal_attention(node: Node, *, has_onednn: bool) -> Node | None:
    """None for a prompt that oneDNN's lowering takes."""
    (q, k, v, *shifts), offset, window = node.inputs, node.attrs["offset"], node.attrs["window"]
    if node.ndim not in (4, 5) or node.dtype != FLOAT32 or not all(_is_by_row(each, node.ndim) for each in shifts):
        return masked_attention(node)
    queries, keys = q.shape[-2], k.shape[-2]
    is_prompt = has_onednn and not shifts and node.attrs["scale"] and queries > FEW_ROWS  # sgemm by zero loses a NaN
    if is_prompt and 0 <= offset <= keys - queries and (not window or offset + queries <= window):
        return None
    if unwidened(k).dtype == unwidened(v).dtype == _FLOAT16:
        k, v = unwidened(k), unwidened(v)
    sees_last_key = not shifts and queries + offset >= keys
    sees_all = sees_last_key and same(queries, 1) and (not window or offset < window)
    # Two matmuls read the keys and values once for all the heads that share them.
    if sees_all and (k.dtype == FLOAT32 or (has_onednn and thin_shape(node))):
        return masked_attention(node)
    padded = queries if queries <= FEW_ROWS else round_up(queries, _TILE)
    operands = [ops.pad(q, ops.scalar(0, FLOAT32), (*[(0, 0)] * (q.ndim - 2), (0, padded - queries), (0, 0))), k, v]
    first_sees = ops.reshape(ops.scalar(offset, INT64), (1, 1))
    if shifts:
        first_sees = ops.elementwise("add", first_sees, ops.reshape(shifts[0], (shifts[0].size, 1)))
    if not sees_all:
        operands.append(_diagonals(first_sees, padded, keys, window))
    if not sees_last_key and not same(queries, 1):  # a tile multiplies by its masked keys too, which may hold NaN
        is_used = ops.elementwise("less", ops.iota(keys), _plus(first_sees, queries))
        operands.append(ops.cast(ops.elementwise("where", is_used, ops.iota(keys), ops.scalar(-1, INT64)), _INT32))
    shape = (*node.shape[:-2], padded, node.shape[-1])
    result = emit("flash_attention", operands, shape, FLOAT32, scale=node.attrs["scale"])
    return ops.slice_axis(result, node.ndim - 2, 0, queries)


def thin_shape(attention: Node) -> tuple[Dim, Dim, Dim] | None:
    """For a step of decoding: the batch, the heads of the cache, and the query heads that share each."""
    _, k, v, *_ = attention.inputs
    is_step = same(attention.shape[-2], 1) and isinstance(k.shape[-2], Size)
    if not (is_step and attention.ndim == k.ndim == v.ndim >= 4 and same(k.shape[-3], v.shape[-3])):
        return None
    batch, *heads = attention.shape[:-2]
    return (batch, product(heads[:-1]), heads[-1]) if same(k.shape[-3], 1) else (batch, product(heads), 1)


def half_cache(node: Node) -> Node | None:
    """oneDNN's lowering widens the cache of a step a piece at a time."""
    if node.op != "attention" or node.dtype != FLOAT32 or not thin_shape(node):
        return None
    q, k, v, *mask = node.inputs
    if k.dtype == FLOAT32 and unwidened(k).dtype == unwidened(v).dtype == _FLOAT16:
        return emit("attention", [q, unwidened(k), unwidened(v), *mask], node.shape, FLOAT32, **node.attrs)
    return None


def _is_by_row(shifts: Node, ndim: int) -> bool:
    return same(shifts.size, shifts.shape[0] if shifts.ndim == ndim else 1)


def _plus(positions: Node, size: Dim) -> Node:
    return ops.elementwise("add", positions, ops.scalar(size, INT64))


def _diagonals(first_sees: Node, queries: Dim, keys: Dim, window: int) -> Node:
    """For each row of the batch, the mask's diagonals from its lower left corner on. Each holds one number."""
    places, last = ops.iota(queries + keys - 1), _plus(first_sees, queries - 1)
    visible = ops.elementwise("less_equal", places, last)
    if window:
        visible = ops.elementwise("bitwise_and", visible, ops.elementwise("less", _plus(last, -window), places))
    return ops.elementwise("where", visible, ops.scalar(0, _FLOAT16), ops.scalar(-math.inf, _FLOAT16))


def add_flash_attention(on: Lowering, node: Node) -> None:
    (batch, *heads, queries, width), (q, k, v, *others) = node.shape, map(on.view, node.inputs)
    are_shared = len(heads) == 2 and all(each.ndim < 3 or same(each.shape[-3], 1) for each in (k, v))
    key_heads = (heads[0], 1) if are_shared else heads

    def by_head(view: View, counts: tuple[Dim, ...] | list[Dim]) -> View:
        view = view if view.is_contiguous_along(-1) and not view.runs_backwards else on.dense(view)
        view, shape = view.broadcast((batch, *counts, *view.shape[-2:])), (batch, product(counts), *view.shape[-2:])
        return view.reshape(shape) or reshaped(on.dense(view), shape)

    reads = [by_head(q, heads), by_head(k, key_heads), by_head(v, key_heads)]
    if others:
        diagonals, *used = map(on.dense, others)
        shape, strides = (batch, 1, queries, k.shape[-2]), (diagonals.strides[0], 0, -1, 1)
        reads.append(View(diagonals.buffer, shape, strides, diagonals.offset + queries - 1))
        reads += [each.broadcast((batch, k.shape[-2])) for each in used]
    out = new_view(FLOAT32, (batch, queries, product(heads), width))
    add_operator(on, FlashAttention("flash_attn_ext", (node.attrs["scale"],)), reads, out)
    on.views[node] = reshaped(out.transpose((0, 2, 1, 3)), node.shape)
