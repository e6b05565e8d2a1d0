"""ONNX Runtime's attention operators. An input annotated `None` is one that we refuse."""

import math
from collections.abc import Sequence
from typing import Literal

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.indexing import update_rows, update_slice
from ggml_py.errors import InvalidModel
from ggml_py.ir.ops import require
from ggml_py.ir.sizes import Dim, Shape, same
from ggml_py.onnx.operators.attention import (
    as_bias,
    attend_causally,
    merge_heads,
    require_heads,
    require_tables,
    rotary_embedding,
    rotate,
    share_heads,
    soft_capped,
    split_heads,
)
from ggml_py.onnx.operators.common import along, extremes, require_shape, rows_of, scalar, size, widen
from ggml_py.onnx.operators.microsoft_fused import MICROSOFT, plus
from ggml_py.onnx.registry import Flag, operator
from ggml_py.onnx.site import Site

MASK_FILTER = -10000.0


def _scores(q: Array, k: Array, scale: float) -> Array:
    return widen(q) @ widen(share_heads(k, q.shape[1])).mT * (scale or 1 / math.sqrt(int(q.shape[-1])))


def _mix(weights: Array, v: Array) -> Array:
    return merge_heads(weights @ widen(share_heads(v, weights.shape[1]))).astype(v.dtype)


def _sum(*biases: Array | None) -> Array | None:
    given = [widen(bias) for bias in biases if bias is not None]
    return sum(given[1:], given[0]) if given else None


def _require_score_bias(bias: Array | None, q: Array, keys: Dim) -> None:
    batch, heads, queries, _ = q.shape
    require_shape("attention_bias", bias, *((b, h, queries, keys) for b in (batch, 1) for h in (heads, 1)), query=q)


def _require_mask(name: str, mask: Array | None, q: Array, keys: Dim, *others: Shape) -> None:
    batch, _, queries, _ = q.shape
    require_shape(name, mask, (batch, keys), (batch, queries, keys), (batch,), (3 * batch + 2,), *others, query=q)


def _unpadded(mask: Array, batch: Dim, keys: Dim) -> Array:
    """Which keys count, from a mask of 0 and 1; or from each row's end, which may be followed by each row's start."""
    if mask.ndim > 1:
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    before_end = xp.arange(keys) < along(mask[:batch], 0, 4)
    return before_end & (xp.arange(keys) >= along(mask[batch:], 0, 4)) if mask.shape[0] == 2 * batch else before_end


def _masked_scores(
    q: Array,
    k: Array,
    past: Dim,
    mask: Array | None,
    bias: Array | None,
    causal: int,
    filter_value: float,
    scale: float,
) -> Array:
    """Padding lowers a score by `filter_value`, so a row that is all padding still has weights."""
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    _require_score_bias(bias, q, keys)
    padding = None if mask is None else xp.where(_unpadded(mask, batch, keys), 0.0, filter_value)
    future = as_bias(xp.arange(keys) <= xp.arange(queries)[:, None] + past) if causal and queries > 1 else None
    return plus(_scores(q, k, scale), _sum(padding, future, bias))


def require_projection(x: Array, w: Array, bias: Array | None) -> None:
    require_shape("the input", x, (None, None, None))
    require_shape("weights", w, (x.shape[2], None), input=x)
    require_shape("bias", bias, w.shape[1:], weights=w)


def packed_attention(
    projected: Array,
    widths: Sequence[int] | None,
    heads: int,
    mask: Array | None,
    past: Array | None,
    bias: Array | None,
    causal: int,
    filter_value: float,
    scale: float,
) -> Array | tuple[Array, Array]:
    """Self-attention, from queries, keys and values that lie side by side on the last axis."""
    q, k, v = (split_heads(part, heads) for part in xp.split(projected, widths or 3, axis=-1))
    if past is not None:
        require_shape("past", past, (2, *k.shape[:2], None, k.shape[3]), key=k)
        k, v = xp.concat([past[0], k], axis=2), xp.concat([past[1], v], axis=2)
    _require_mask("mask_index", mask, q, k.shape[2], (2 * q.shape[0],), (q.shape[0], 1), (1, 1))
    scores = _masked_scores(q, k, k.shape[2] - q.shape[2], mask, bias, causal, filter_value, scale)
    y = _mix(xp.softmax(scores), v)
    return (y, xp.stack([k, v])) if k.shape == v.shape else y


@operator("Attention", domain=MICROSOFT)
def attention(
    x: Array,
    w: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_sequence_length: None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = MASK_FILTER,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    rotary_embedding_dim: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> Array | tuple[Array, Array]:
    require_projection(x, w, bias)
    return packed_attention(
        plus(x @ w, bias),
        qkv_hidden_sizes,
        num_heads,
        mask,
        past,
        attention_bias,
        unidirectional,
        mask_filter_value,
        scale,
    )


def _as_heads(q: Array, k: Array | None, v: Array | None, bias: Array | None, heads: int) -> list[Array]:
    """[batch, heads, steps, size], from any of MultiHeadAttention's layouts."""
    parts = [part for part in (q, k, v) if part is not None]
    if parts[-1].ndim == 5:
        parts[-1:] = (xp.flatten(part, 2) for part in xp.unstack(parts[-1], axis=3))
    require(len(parts) == 3, "needs a query, a key and a value, apart or packed")
    q, k, v = parts
    require_shape("query", q, (None, None, None))
    batch, _, width = q.shape
    require_shape("key", k, (batch, None, width), (batch, heads, None, None), query=q)
    require_shape("value", v, (*k.shape[:-1], None), key=k)
    require_shape("bias", bias, (2 * width + v.shape[-1] * (heads if v.ndim == 4 else 1),), query=q, value=v)
    # Keys and values that come as heads were projected earlier, bias and all.
    biases = [None] * 3 if bias is None else [bias[:width], bias[width : 2 * width], bias[2 * width :]]
    return [part if part.ndim == 4 else split_heads(plus(part, own), heads) for part, own in zip(parts, biases)]


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    q: Array,
    k: Array | None = None,
    v: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_k: Array | None = None,
    past_v: Array | None = None,
    past_sequence_length: None = None,
    cache_indirection: None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASK_FILTER,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> tuple[Array, Array, Array, Array]:
    q, k, v = _as_heads(q, k, v, bias, num_heads)
    require_heads(q, k, v, past_k, past_v)
    past: Dim = 0
    if past_k is not None and past_v is not None:
        past, k, v = past_k.shape[2], xp.concat([past_k, k], axis=2), xp.concat([past_v, v], axis=2)
    _require_mask("key_padding_mask", mask, q, k.shape[2])
    scores = _masked_scores(q, k, past, mask, attention_bias, unidirectional, mask_filter_value, scale)
    return _mix(xp.softmax(scores), v), k, v, scores.astype(q.dtype)


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: Flag = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """A lone position is that of the first step. `scale` has no effect in ONNX Runtime either."""
    require(
        x.ndim in (3, 4) and cos.ndim == 2 and cos.shape[1] > 0,
        f"cannot turn {list(x.shape)} by a table of {list(cos.shape)}",
    )
    if positions.ndim < 2:
        positions = xp.broadcast_to(scalar(positions) + xp.arange(x.shape[-2]), (x.shape[0], x.shape[-2]))
    heads = num_heads if rotary_embedding_dim else int(x.shape[-1] // (2 * cos.shape[1]))
    return rotary_embedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=rotary_embedding_dim
    )


def _written_at(cache: Array, new: Array, starts: Array, capacity: Dim) -> Array:
    """Each row's cache up to its start, then its new steps, then zeros."""
    offsets = xp.arange(capacity)[:, None] - starts
    old = xp.pad(cache, [(0, 0), (0, 0), (0, capacity - cache.shape[2]), (0, 0)])
    placed = xp.take_along_axis(new, xp.clip(offsets, 0, new.shape[2] - 1), axis=2)
    return xp.where(offsets < 0, old, xp.where(offsets < new.shape[2], placed, 0))


def _written_in_place(cache: Array, new: Array, starts: Array | Dim) -> Array:
    """The same, but that what lies after the new steps stays."""
    if isinstance(starts, Array):
        return update_rows(cache, new, xp.flatten(starts), axis=2)
    return update_slice(cache, new, (0, 0, starts, 0))


def _written_as_block(cache: Array, new: Array, start: Dim) -> Array:
    """As `_written_at`, where all rows have one start and the cache has room."""
    (batch, heads, capacity, width), end = cache.shape, start + new.shape[2]
    zeros = xp.zeros((batch, heads, capacity - end, width), dtype=cache.dtype)
    return update_slice(_written_in_place(cache, new, start), zeros, (0, 0, end, 0))


def _softmax_with_sink(scores: Array, sink: Array | None) -> Array:
    """A sink is one more score for each head, whose weight goes to no value."""
    if sink is None:
        return xp.softmax(scores)
    column = xp.broadcast_to(along(widen(sink), 1, 4), (*scores.shape[:-1], 1))
    return xp.softmax(xp.concat([scores, column], axis=-1))[..., :-1]


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    q: Array,
    k: Array | None,
    v: Array | None,
    past_k: Array | None,
    past_v: Array | None,
    last_positions: Array,
    total_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm_weight: None = None,
    k_norm_weight: None = None,
    query_seqlens: None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: Flag = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: Flag = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
    site: Site,
) -> tuple[Array, ...]:
    """Rows may differ in length: a prompt is padded on the right, and the cache may have room to spare.

    That room is zeroed, unless past and present share a buffer.
    """
    require((k is None) == (v is None), "key and value must be given together")
    if k is None or v is None:
        q, k, v = xp.split(
            split_heads(q, num_heads + 2 * kv_num_heads), [num_heads, kv_num_heads, kv_num_heads], axis=1
        )
    else:
        require_shape("key", k, (*q.shape[:2], None), query=q)
        require_shape("value", v, k.shape, key=k)
        q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    require_heads(q, k, v, past_k, past_v)
    past_k, past_v = (new[:, :, :0] if old is None else old for old, new in ((past_k, k), (past_v, v)))
    (batch, _, steps, _), total, room = q.shape, size(total_length), past_k.shape[2]
    require(last_positions.size == batch, f"seqlens_k has shape {list(last_positions.shape)}, and needs [{batch}]")
    require_shape("head_sink", head_sink, (num_heads,))
    _require_score_bias(attention_bias, q, total)
    shortest, longest = (position + 1 for position in extremes(last_positions))
    require(
        shortest > 0 and longest <= total <= room + steps,
        f"lengths of {shortest} to {longest} and a total of {total} do not fit {room} cached and {steps} new steps",
    )
    is_shared = site.shares_buffer(1, 3) and site.shares_buffer(2, 4) and steps <= total <= room
    is_even = steps <= shortest and (same(batch, 1) or shortest == longest)
    start: Dim = shortest - steps  # of every row, if they are even
    by_row = xp.full((1,), start) if is_even else xp.flatten(last_positions).astype(xp.int64) + (1 - steps)
    starts = along(by_row if start >= 0 else xp.maximum(by_row, 0), 0, 4)
    places = starts + xp.arange(steps)[:, None]
    if do_rotary:
        if cos is None or sin is None:
            raise InvalidModel("do_rotary needs cos_cache and sin_cache")
        require_tables(cos, sin, None)
        require_shape("position_ids", positions, (batch, steps), query=q)
        turns = places[:, 0, :, 0] if positions is None else positions
        cosines, sines = (rows_of(table, turns)[:, None] for table in (cos, sin))
        q, k = (rotate(x, cosines, sines, rotary_interleaved).astype(x.dtype) for x in (q, k))
    k, v = (widen(x).astype(x.dtype) for x in (k, v))  # rounded, as later steps will find them
    if is_shared:
        k, v = (_written_in_place(*each, start if is_even else starts) for each in ((past_k, k), (past_v, v)))
    elif is_even and start == room:
        k, v = xp.concat([past_k, k], axis=2), xp.concat([past_v, v], axis=2)
    elif is_even and total <= room:
        k, v = _written_as_block(past_k, k, start), _written_as_block(past_v, v, start)
    else:
        k, v = _written_at(past_k, k, starts, max(total, room)), _written_at(past_v, v, starts, max(total, room))
    keys, values = k[:, :, :total], v[:, :, :total]
    has_sink = head_sink is not None or smooth_softmax == 1
    if not (softcap > 0 or has_sink or attention_bias is not None or site.is_wanted(3) or local_window_size == 0):
        offset, shifts = (start, None) if is_even else (0, xp.flatten(starts))
        scale = scale or 1 / math.sqrt(int(q.shape[-1]))
        y = attend_causally(q, keys, values, scale, offset, shifts, max(local_window_size, 0))
        return xp.flatten(y, 2).astype(v.dtype), k, v
    if is_shared and not (is_even and shortest == total):  # the room may hold NaN
        keys, values = (xp.where(xp.arange(total)[:, None] < starts + steps, each, 0) for each in (keys, values))
    behind = places - xp.arange(total)
    visible = (behind >= 0) & (behind < local_window_size) if local_window_size >= 0 else behind >= 0
    masked = plus(soft_capped(_scores(q, keys, scale), softcap), _sum(as_bias(visible), attention_bias))
    weights = _softmax_with_sink(masked, xp.zeros(1) if head_sink is None and has_sink else head_sink)
    shown = weights if qk_output == 2 else xp.where(visible, masked, 0)
    return _mix(weights, values), k, v, shown.astype(q.dtype)
