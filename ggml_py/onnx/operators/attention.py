"""Attention and rotary position embeddings."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array, ArrayLike
from ggml_py.array.base import FLOAT32, promote
from ggml_py.ir import ops
from ggml_py.ir.ops import require
from ggml_py.ir.sizes import Dim
from ggml_py.onnx.graph import Graph, OnnxNode, new_value
from ggml_py.onnx.operators.common import along, require_broadcast, require_shape, rounds_once, rows_of, widen
from ggml_py.onnx.registry import Flag, operator
from ggml_py.onnx.site import Inline, Site


def split_heads(x: Array, heads: Dim) -> Array:
    """[batch, steps, heads · size] as [batch, heads, steps, size]."""
    require(x.ndim == 3 and heads > 0 and x.shape[2] % heads == 0, f"cannot split {list(x.shape)} into {heads} heads")
    return xp.moveaxis(xp.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def merge_heads(x: Array) -> Array:
    return xp.flatten(xp.moveaxis(x, 1, 2), 2)


def share_heads(x: Array, heads: Dim) -> Array:
    """Keys or values, repeated for the query heads that share them."""
    require(x.shape[1] > 0 and heads % x.shape[1] == 0, f"{heads} query heads cannot share {x.shape[1]} key heads")
    return xp.repeat(x, heads // x.shape[1], axis=1)


def require_heads(q: Array, k: Array, v: Array, past_k: Array | None, past_v: Array | None) -> None:
    """All are [batch, heads, steps, size], and none broadcasts."""
    require((past_k is None) == (past_v is None), "past_key and past_value must be given together")
    require_shape("key, as heads,", k, (q.shape[0], None, None, q.shape[3]), query=q)
    require_shape("value, as heads,", v, (*k.shape[:3], None), key=k)
    if past_k is not None:
        require_shape("past_key", past_k, (*k.shape[:2], None, k.shape[3]), key=k)
        require_shape("past_value", past_v, (*past_k.shape[:3], v.shape[3]), past_key=past_k, value=v)


def soft_capped(scores: Array, cap: float) -> Array:
    return xp.tanh(scores / cap) * cap if cap > 0 else scores


def as_bias(visible: Array) -> Array:
    return xp.where(visible, 0.0, -math.inf)


def _scores(q: Array, k: Array, scale: float | None) -> Array:
    keys = widen(share_heads(k, q.shape[1]))
    return widen(q) @ keys.mT * (1 / math.sqrt(int(q.shape[-1])) if scale is None else scale)


def attend_causally(
    q: Array, k: Array, v: Array, scale: float, offset: Dim, shifts: Array | None = None, window: int = 0
) -> Array:
    """As `ops.causal_attention`, with a shift for each row, and with heads that share keys.

    The result is [batch, steps, heads, size].
    """
    (batch, heads, steps, size), groups = q.shape, k.shape[1]
    require(groups > 0 and heads % groups == 0, f"{heads} query heads cannot share {groups} key heads")
    q = xp.reshape(q, (batch, groups, heads // groups, steps, size))
    queries, keys, values = promote(q, k[:, :, None], v[:, :, None])
    by_row = None if shifts is None else along(shifts.astype(xp.int64), 0, 5).node
    y = Array(ops.causal_attention(queries, keys, values, by_row, scale, offset, window))
    return xp.reshape(xp.moveaxis(y, 3, 1), (batch, steps, heads, v.shape[3]))


def _visible(queries: Dim, keys: Dim, offset: ArrayLike, left: int, right: int, length: Array | None) -> list[Array]:
    """The conditions for a query to see a key. A negative bound is no bound."""
    ahead = xp.arange(keys) - (xp.arange(queries)[:, None] + offset)
    conditions = [-left <= ahead] * (left >= 0) + [ahead <= right] * (right >= 0)
    return conditions if length is None else [*conditions, xp.arange(keys) < length]


@operator("Attention", since=23)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_k: Array | None = None,
    past_v: Array | None = None,
    lengths: Array | None = None,
    *,
    is_causal: Flag = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: np.dtype = FLOAT32,
    site: Site,
) -> tuple[Array, ...]:
    require(q.ndim == k.ndim == v.ndim in (3, 4), f"needs ranks of 3 or of 4, not {q.ndim}, {k.ndim} and {v.ndim}")
    require(past_k is None or lengths is None, "nonpad_kv_seqlen cannot be given with past_key")
    require(0 <= qk_matmul_output_mode <= 3, f"unknown qk_matmul_output_mode {qk_matmul_output_mode}")
    packed = q.ndim == 3
    if packed:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    require_heads(q, k, v, past_k, past_v)
    require_shape("nonpad_kv_seqlen", lengths, q.shape[:1], query=q)
    offset: Any = 0
    if past_k is not None and past_v is not None:
        offset, k, v = past_k.shape[2], xp.concat([past_k, k], axis=2), xp.concat([past_v, v], axis=2)
    (_, heads, queries, _), keys = q.shape, k.shape[2]
    is_plain = mask is None and softcap <= 0 and softmax_precision != np.float64 and not site.is_wanted(3)
    if is_causal and is_plain:
        factor = 1 / math.sqrt(int(q.shape[-1])) if scale is None else scale
        first = -queries if lengths is not None else offset
        y = attend_causally(q, k, v, factor, first, lengths, max(left_window_size + 1, 0))
        return (xp.flatten(y, 2) if packed else xp.moveaxis(y, 1, 2)).astype(q.dtype), k, v
    if lengths is not None:
        lengths = along(lengths, 0, 4)
        offset = lengths - queries
    conditions = _visible(queries, keys, offset, left_window_size, 0 if is_causal else right_window_size, lengths)
    scores = _scores(q, k, scale)
    biases = [as_bias(functools.reduce(xp.logical_and, conditions))] if conditions else []
    if mask is not None:
        require(mask.ndim > 0 and mask.shape[-1] <= keys, f"a mask of {list(mask.shape)} does not fit {keys} keys")
        if site.opset < 24 and mask.shape[-1] == 1:  # later opsets pad a short mask instead
            mask = xp.broadcast_to(mask, (*mask.shape[:-1], keys))
        pads = [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])]
        biases.append(xp.pad(as_bias(mask) if mask.dtype == bool else widen(mask), pads, value=-math.inf))
        require_broadcast("attn_mask", biases[-1], scores)
    bias = functools.reduce(xp.add, biases) if biases else None

    capped = soft_capped(scores, softcap)
    biased = capped if bias is None else capped + bias
    weights = xp.softmax(biased.astype(xp.result_type(biased, softmax_precision))).astype(scores.dtype)
    y = weights @ widen(share_heads(v, heads))
    if bias is not None and (mask is not None or lengths is not None or left_window_size >= 0):
        blind = xp.max(bias, axis=-1, keepdims=True) == -math.inf
        y, weights = xp.where(blind, 0, y), xp.where(blind, 0, weights)
    shown = (scores, capped, biased, weights)[qk_matmul_output_mode]
    return (merge_heads(y) if packed else y).astype(q.dtype), k, v, shown.astype(q.dtype)


@operator("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    prob_mod: Graph | None = None,
    scale: float | None = None,
    score_mod: Graph | None = None,
    softmax_precision: np.dtype | None = None,
    site: Site,
) -> Inline:
    """A graph in which the two modifiers stand between the steps of attention."""

    def scores(q: Array, k: Array) -> Array:
        raw = _scores(q, k, scale)
        return raw if softmax_precision is None else raw.astype(softmax_precision)

    def step(function: Callable[..., Array], inputs: list[int | None], modifier: Graph | None = None) -> int:
        result = modifier.inputs[0] if modifier else new_value()
        nodes.extend([OnnxNode(site.node.label, function, inputs, [result]), *(modifier.nodes if modifier else ())])
        return modifier.outputs[0] if modifier else result

    require(q.ndim == k.ndim == v.ndim == 4, f"needs ranks of 4, not {q.ndim}, {k.ndim} and {v.ndim}")
    require_heads(q, k, v, None, None)
    if Graph not in site.node.state:
        nodes: list[OnnxNode] = []
        weights = step(xp.softmax, [step(scores, site.node.inputs[:2], score_mod)], prob_mod)
        y = step(lambda w, v: (w @ share_heads(v, w.shape[1])).astype(v.dtype), [weights, site.node.inputs[2]])
        site.node.state[Graph] = Graph(nodes, [], [y])
    return Inline(site.node.state[Graph])


def require_tables(cos: Array, sin: Array, *rows: Dim | None) -> None:
    require_shape("cos_cache", cos, (*rows, None))
    require_shape("sin_cache", sin, cos.shape, cos_cache=cos)


def rotate(x: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """Turn a pair of the last axis's leading elements by each angle. The elements beyond them stay."""
    turning, cosines, sines = promote(x, cos, sin)
    return Array(ops.rotary(turning, cosines, sines, int(cos.shape[-1]), bool(interleaved)))


@operator("RotaryEmbedding", since=23)
@rounds_once
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = x if x.ndim == 4 else split_heads(x, num_heads)
    batch, _, steps, _ = heads.shape
    require_shape("position_ids", positions, (batch, steps), input=x)
    require_tables(cos, sin, *((batch, steps) if positions is None else (None,)))
    turning = rotary_embedding_dim or heads.shape[-1]
    require(cos.shape[-1] == turning // 2, f"{cos.shape[-1]} angles cannot turn {turning} elements")
    cos, sin = (table if positions is None else rows_of(table, positions) for table in (cos, sin))
    y = rotate(heads, cos[:, None], sin[:, None], interleaved)
    return y if x.ndim == 4 else merge_heads(y)
